//! The HTTP fronts. This file takes a request through the checks to its route.

mod allowance;
mod bridge;
mod events;
mod guard;
mod listener;
mod mux;
mod once;
pub mod page;
mod rejection;
mod reply;
mod request;
mod sessionless;
mod sse;
mod streamable;
mod table;

use std::{sync::Arc, time::Duration};

use http::{Method, StatusCode, request::Parts};
use hyper::body::Incoming;

pub use self::listener::Listener;
use self::{
    allowance::Allowances, bridge::Bridges, guard::Guard, page::Page, rejection::Rejection,
    reply::Response, request::Call, sessionless::Sessionless, sse::SseSessions,
    streamable::Streamable,
};
use crate::{
    access::Caller, config::Config, name::Target, report, router::Router, session::RefusalKind,
    telemetry::exposition,
};

pub struct Ingress {
    router: Arc<Router>,
    guard: Guard,
    page: Page,
    streamable: Arc<Streamable>,
    sessionless: Sessionless,
    sse: Arc<SseSessions>,
    bridges: Bridges,
    allowances: Allowances,
    read_timeout: Duration,
    keep_alive: Duration,
}

impl Ingress {
    pub fn new(router: Arc<Router>, page: Page, config: &Config, no_auth: bool) -> Arc<Self> {
        Arc::new(Self {
            guard: Guard::new(&config.http, router.access.clone(), no_auth),
            streamable: Streamable::new(router.clone()),
            sessionless: Sessionless::new(router.clone()),
            sse: SseSessions::new(router.clone(), config.http.public_url.as_ref()),
            bridges: Bridges::new(router.clone()),
            allowances: Allowances::new(config.node.max_message_size),
            read_timeout: config.http.read_timeout.get(),
            keep_alive: config.http.keep_alive.get(),
            router,
            page,
        })
    }

    pub async fn serve(self: Arc<Self>, request: http::Request<Incoming>) -> Response {
        let (head, body) = request.into_parts();
        if let Some(response) = health(&self.router, &head) {
            return response;
        }
        let origin = match self.guard.check_site(&head) {
            Ok(origin) => origin,
            Err(refusal) => {
                self.router.telemetry.refused(&Caller::Anonymous, None, &refusal);
                return Rejection::from(refusal).into();
            }
        };
        let mut response = match head.method {
            Method::OPTIONS => guard::preflight(&head),
            _ => self.route(head, body).await.unwrap_or_else(Into::into),
        };
        guard::share_with(origin, &mut response);
        response
    }

    async fn route(&self, head: Parts, body: Incoming) -> Result<Response, Rejection> {
        let caller = self.guard.authenticate(&head);
        let path = head.uri.path().trim_matches('/');
        let (route, rest) = path.split_once('/').unwrap_or((path, ""));
        if !matches!(route, "mcp" | "sse" | "bridge")
            && let Some(page) = Box::pin(self.page.serve(&head, caller.as_ref().ok())).await
        {
            return Ok(page);
        }
        let caller = caller.inspect_err(|refusal| {
            self.router.telemetry.refused(&Caller::Anonymous, None, refusal)
        })?;
        let (route, target) = Route::parse(route, rest)?;
        let mut call = Call::new(head, caller, target, self.keep_alive);
        if call.head.method == Method::POST {
            let packet =
                request::read(&mut call, body, &self.allowances, self.read_timeout).await?;
            let packet = call.traced(packet);
            let id = packet.messages.first().filter(|_| !packet.batch).and_then(|m| m.request_id());
            let posted = match route {
                Route::Mcp if sessionless::claims(&call, &packet) => {
                    Box::pin(self.sessionless.post(call, packet)).await
                }
                Route::Mcp => self.streamable.post(call, packet).await,
                Route::Sse => Box::pin(self.sse.post(call, packet)).await,
                Route::Bridge => Box::pin(self.bridges.post(call, packet)).await,
            };
            return posted.map_err(|rejection| rejection.answering(id));
        }
        match (route, &call.head.method) {
            (Route::Mcp, &Method::GET) => self.streamable.listen(&call),
            (Route::Mcp, &Method::DELETE) => Box::pin(self.streamable.delete(&call)).await,
            (Route::Sse, &Method::GET) => Box::pin(self.sse.open(call)).await,
            (Route::Bridge, &Method::GET) => Box::pin(self.bridges.listen(call)).await,
            _ => {
                let methods = route.methods();
                Err(Rejection::method_not_allowed(methods, format!("this route takes {methods}")))
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Route {
    Mcp,
    Sse,
    Bridge,
}

impl Route {
    fn methods(self) -> &'static str {
        match self {
            Self::Mcp => "GET, POST, DELETE, OPTIONS",
            Self::Sse | Self::Bridge => "GET, POST, OPTIONS",
        }
    }

    fn parse(route: &str, target: &str) -> Result<(Self, Target), Rejection> {
        let unknown = |cause: String| Rejection::from(RefusalKind::Unknown.because(cause));
        let route = match route {
            "mcp" => Self::Mcp,
            "sse" => Self::Sse,
            "bridge" => Self::Bridge,
            _ => {
                let routes = "/mcp, /mcp/TARGET, /sse/TARGET and /bridge/SERVICE";
                return Err(unknown(format!("there is no such route: the routes are {routes}")));
            }
        };
        let target = match target {
            "" => Target::hub(),
            target => target.parse().map_err(|bad| unknown(format!("no such target: {bad}")))?,
        };
        Ok((route, target))
    }
}

/// Serves the listener that has only the metrics, and asks for no token.
pub async fn serve_metrics(router: Arc<Router>, request: http::Request<Incoming>) -> Response {
    let (head, _) = request.into_parts();
    match health(&router, &head) {
        Some(response) => response,
        None if head.uri.path() == "/metrics" => {
            reply::full(StatusCode::OK, exposition::CONTENT_TYPE, report::metrics(&router).await)
        }
        None => Rejection::from(RefusalKind::Unknown.because("this port serves /metrics")).into(),
    }
}

/// Answered for any Host and with no token, since that is how orchestrators ask.
fn health(router: &Router, head: &Parts) -> Option<Response> {
    let (status, text) = match head.uri.path().trim_end_matches('/') {
        "/readyz" if router.registry.is_draining() => {
            (StatusCode::SERVICE_UNAVAILABLE, "draining\n")
        }
        "/healthz" | "/readyz" => (StatusCode::OK, "ok\n"),
        _ => return None,
    };
    Some(reply::full(status, "text/plain", text))
}
