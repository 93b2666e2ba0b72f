//! The methods of `slotmesh.v1.Admin`, whose comments in `admin.proto` are their contract.

use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{Stream, StreamExt, stream};
use slotmesh_proto::v1::{self, admin_server::Admin};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Request, Response, Result, Status, Streaming, codegen::BoxStream};

use super::{
    Parts,
    listings::{self, count},
    requests::{self, parse},
    session,
    status::{invalid, status},
};
use crate::{
    access::{ClientChange, GrantChange},
    config::{Grant, Partner, Period},
    diagnosis,
    ingress::page::Page,
    name::Name,
    reload::Reloader,
    report,
    router::Router,
    service::{Health, Role, ServiceView},
    session::SessionId,
    store,
    telemetry::audit,
};

const INVITE_LIFETIME: Period = Period::secs(24 * 3600);
/// How often a watch looks for what the registry does not announce: slots, and partners' services.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

type Reply<T> = Result<Response<T>>;

pub struct Api {
    router: Arc<Router>,
    reloader: Arc<Reloader>,
    page: Page,
    http_url: String,
    http_address: SocketAddr,
    no_auth: bool,
    home: PathBuf,
    tcp_address: Option<SocketAddr>,
    started: Instant,
    /// The limit that the node started with; a reload does not change it.
    max_message_size: usize,
    /// Keeps a service from being removed between the check that it exists and its grant.
    granting: Arc<Mutex<()>>,
    closing: CancellationToken,
}

impl Api {
    pub fn new(
        Parts { router, reloader, page, http_url, http_address, no_auth }: Parts,
        home: PathBuf,
        tcp_address: Option<SocketAddr>,
        closing: CancellationToken,
    ) -> Self {
        Self {
            max_message_size: reloader.config().node.max_message_size.bytes(),
            started: Instant::now(),
            granting: Arc::default(),
            router,
            reloader,
            page,
            http_url,
            http_address,
            no_auth,
            home,
            tcp_address,
            closing,
        }
    }

    fn service(&self, name: &Name) -> Result<ServiceView> {
        self.router.registry.get(name).ok_or_else(|| no_service(name))
    }

    /// Reads grants that are about to be given. One on a missing service would be a typing
    /// mistake, or would open a later service of that name unnoticed.
    fn new_grants(&self, grants: &[String]) -> Result<Vec<Grant>> {
        let grants = requests::grants(grants)?;
        for grant in &grants {
            self.service(&grant.service)?;
            if !grant.is_live(std::time::SystemTime::now()) {
                return Err(invalid(format!("`{grant}` has already expired")));
            }
        }
        Ok(grants)
    }

    fn require_serving(&self) -> Result<()> {
        match self.router.registry.is_draining() {
            true => Err(stopping()),
            false => Ok(()),
        }
    }

    fn stream<T: Send + 'static>(
        &self,
        items: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> Reply<BoxStream<T>> {
        let closing = self.closing.clone();
        let items = items.take_until(closing.clone().cancelled_owned());
        // A stream that was cut short must not look complete.
        let cut = stream::once(async move { closing.is_cancelled().then(|| Err(stopping())) });
        reply(Box::pin(items.chain(cut.filter_map(std::future::ready))))
    }
}

fn reply<T>(message: T) -> Reply<T> {
    Ok(Response::new(message))
}

fn stopping() -> Status {
    Status::unavailable("the node is stopping")
}

fn no_service(name: &Name) -> Status {
    Status::not_found(format!("there is no local service `{name}`: `slotmesh list` shows them"))
}

/// Runs a change of several steps to its end, even if the client goes away.
async fn finish<T: Send + 'static>(change: impl Future<Output = T> + Send + 'static) -> Result<T> {
    tokio::spawn(change).await.map_err(|error| status(Code::Internal, error))
}

#[tonic::async_trait]
impl Admin for Api {
    type WatchServicesStream = BoxStream<v1::WatchServicesResponse>;
    type ReadLogsStream = BoxStream<v1::ReadLogsResponse>;
    type OpenSessionStream = session::Events;
    type ReadAuditStream = BoxStream<v1::ReadAuditResponse>;

    async fn get_status(&self, _: Request<v1::GetStatusRequest>) -> Reply<v1::GetStatusResponse> {
        let Router { registry, mesh, .. } = &*self.router;
        let (services, partners) = (registry.list(), mesh.partners());
        let healthy = services.iter().filter(|view| matches!(view.health, Health::Healthy));
        let online = partners.iter().filter(|view| view.nodes.iter().any(|node| node.online));
        let sessions = registry.sessions().list();
        reply(v1::GetStatusResponse {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime: listings::duration(self.started.elapsed()),
            draining: registry.is_draining(),
            peer_id: mesh.peer_id().to_string(),
            addresses: mesh.addresses().iter().map(ToString::to_string).collect(),
            http_url: self.http_url.clone(),
            http_address: self.http_address.to_string(),
            no_auth: self.no_auth,
            admin_address: self.tcp_address.map(|at| at.to_string()).unwrap_or_default(),
            config_file: self.reloader.path().map(|p| p.display().to_string()).unwrap_or_default(),
            services: count(services.len()),
            services_healthy: count(healthy.count()),
            partners: count(partners.len()),
            partners_online: count(online.count()),
            sessions: count(sessions.iter().filter(|view| view.role == Role::Session).count()),
        })
    }

    async fn create_page_link(
        &self,
        _: Request<v1::CreatePageLinkRequest>,
    ) -> Reply<v1::CreatePageLinkResponse> {
        reply(v1::CreatePageLinkResponse { url: self.page.link(&self.http_url) })
    }

    async fn reload(&self, _: Request<v1::ReloadRequest>) -> Reply<v1::ReloadResponse> {
        self.require_serving()?;
        let reloader = self.reloader.clone();
        let reloaded = finish(async move { reloader.reload().await }).await?;
        let reloaded = reloaded.map_err(|error| status(Code::FailedPrecondition, error))?;
        let needs_restart = reloaded.needs_restart.into_iter().map(Into::into).collect();
        reply(v1::ReloadResponse { changes: reloaded.changes, needs_restart })
    }

    async fn diagnose(&self, request: Request<v1::DiagnoseRequest>) -> Reply<v1::DiagnoseResponse> {
        let file = request.into_inner().config_file.map(PathBuf::from);
        if file.as_ref().is_some_and(|file| file.is_relative()) {
            return Err(invalid("`config_file` must be an absolute path"));
        }
        let found = diagnosis::of_node(&self.router, &self.reloader, &self.home, file).await;
        reply(v1::DiagnoseResponse { findings: found.into_iter().map(listings::finding).collect() })
    }

    async fn register_service(
        &self,
        request: Request<v1::RegisterServiceRequest>,
    ) -> Reply<v1::RegisterServiceResponse> {
        self.require_serving()?;
        let request = request.into_inner();
        let name = parse(&request.name)?;
        let spec = requests::spec(request.spec.unwrap_or_default())?;
        let (view, unchanged) = match self.router.registry.get(&name) {
            Some(view) if request.allow_unchanged && *view.spec == spec => (Some(view), true),
            Some(view) if request.allow_unchanged || request.validate_only => {
                let other = if *view.spec == spec { "" } else { " with other settings" };
                let cause = format!("a service `{name}` already exists{other}: remove it first");
                return Err(Status::already_exists(cause));
            }
            None if request.validate_only => {
                store::blocking(move || spec.validate()).await.map_err(invalid)?;
                (None, false)
            }
            _ => (Some(self.router.registry.add(name, spec).await?), false),
        };
        let service = view.as_ref().map(listings::service);
        reply(v1::RegisterServiceResponse { service, unchanged })
    }

    async fn unregister_service(
        &self,
        request: Request<v1::UnregisterServiceRequest>,
    ) -> Reply<v1::UnregisterServiceResponse> {
        let name = parse(&request.get_ref().name)?;
        let (registry, granting) = (self.router.registry.clone(), self.granting.clone());
        finish(async move {
            let _granting = granting.lock().await;
            registry.remove(name).await
        })
        .await??;
        reply(v1::UnregisterServiceResponse {})
    }

    async fn list_services(
        &self,
        _: Request<v1::ListServicesRequest>,
    ) -> Reply<v1::ListServicesResponse> {
        reply(v1::ListServicesResponse { services: listings::services(&self.router) })
    }

    async fn watch_services(
        &self,
        _: Request<v1::WatchServicesRequest>,
    ) -> Reply<Self::WatchServicesStream> {
        let start = (self.router.clone(), self.router.registry.watch(), None);
        self.stream(stream::unfold(start, |(router, mut changes, sent)| async move {
            loop {
                let services = listings::services(&router);
                if sent.as_ref() != Some(&services) {
                    let next = (router, changes, Some(services.clone()));
                    return Some((Ok(v1::WatchServicesResponse { services }), next));
                }
                tokio::time::timeout(WATCH_INTERVAL, changes.changed()).await.ok();
            }
        }))
    }

    async fn probe_service(
        &self,
        request: Request<v1::ProbeServiceRequest>,
    ) -> Reply<v1::ProbeServiceResponse> {
        let name = parse(&request.get_ref().name)?;
        let view = self.router.registry.probe(&name).await.ok_or_else(|| no_service(&name))?;
        reply(v1::ProbeServiceResponse { service: Some(listings::service(&view)) })
    }

    async fn read_logs(
        &self,
        request: Request<v1::ReadLogsRequest>,
    ) -> Reply<Self::ReadLogsStream> {
        let v1::ReadLogsRequest { service, follow } = request.into_inner();
        let name = self.service(&parse(&service)?)?.name;
        self.stream(self.router.processes.logs(&name, follow).map(listings::log_line).map(Ok))
    }

    async fn open_session(
        &self,
        request: Request<Streaming<v1::OpenSessionRequest>>,
    ) -> Reply<Self::OpenSessionStream> {
        reply(session::open(&self.router, request.into_inner(), self.max_message_size).await?)
    }

    async fn list_sessions(
        &self,
        _: Request<v1::ListSessionsRequest>,
    ) -> Reply<v1::ListSessionsResponse> {
        let fleet = report::fleet(&self.router).await.into_iter();
        reply(v1::ListSessionsResponse { sessions: fleet.map(listings::member).collect() })
    }

    async fn end_session(
        &self,
        request: Request<v1::EndSessionRequest>,
    ) -> Reply<v1::EndSessionResponse> {
        let id = SessionId(request.get_ref().id);
        if !self.router.registry.sessions().end(id) {
            let cause = format!("there is no session {id}: `slotmesh ps` lists them");
            return Err(Status::not_found(cause));
        }
        reply(v1::EndSessionResponse {})
    }

    async fn create_invite(
        &self,
        request: Request<v1::CreateInviteRequest>,
    ) -> Reply<v1::CreateInviteResponse> {
        let request = request.into_inner();
        let name: Name = parse(&request.name)?;
        let valid_for =
            requests::period("valid_for", request.valid_for)?.unwrap_or(INVITE_LIFETIME);
        let terms = request.terms.unwrap_or_default();
        let _granting = self.granting.lock().await;
        let terms = Partner {
            grants: self.new_grants(&terms.grants)?,
            relay: terms.relay(),
            max_sessions: requests::count(terms.max_sessions),
            rate: terms.rate,
            ..Partner::default()
        };
        let ticket = self.router.mesh.invite(name.clone(), terms, valid_for.get()).await?;
        let invite = self.router.access.state().invites.get_key_value(&name).map(listings::invite);
        reply(v1::CreateInviteResponse { ticket, invite })
    }

    async fn list_invites(
        &self,
        _: Request<v1::ListInvitesRequest>,
    ) -> Reply<v1::ListInvitesResponse> {
        let state = self.router.access.state();
        let open = state.invites.iter().filter(|(_, invite)| invite.is_open());
        reply(v1::ListInvitesResponse { invites: open.map(listings::invite).collect() })
    }

    async fn cancel_invite(
        &self,
        request: Request<v1::CancelInviteRequest>,
    ) -> Reply<v1::CancelInviteResponse> {
        self.router.access.cancel_invite(parse(&request.get_ref().name)?).await?;
        reply(v1::CancelInviteResponse {})
    }

    async fn join_partner(
        &self,
        request: Request<v1::JoinPartnerRequest>,
    ) -> Reply<v1::JoinPartnerResponse> {
        self.require_serving()?;
        let v1::JoinPartnerRequest { ticket, name } = request.into_inner();
        let (name, mesh) = (parse(&name)?, self.router.mesh.clone());
        let view = finish(async move { mesh.join(&ticket, name).await }).await??;
        let services = listings::shared(&self.router, Some(&view.name));
        reply(v1::JoinPartnerResponse { partner: Some(listings::partner(view)), services })
    }

    async fn list_partners(
        &self,
        _: Request<v1::ListPartnersRequest>,
    ) -> Reply<v1::ListPartnersResponse> {
        let partners = self.router.mesh.partners().into_iter().map(listings::partner).collect();
        reply(v1::ListPartnersResponse { partners })
    }

    async fn update_partner(
        &self,
        request: Request<v1::UpdatePartnerRequest>,
    ) -> Reply<v1::UpdatePartnerResponse> {
        let request = request.into_inner();
        let (name, add) = (parse(&request.name)?, request.add.unwrap_or_default());
        let _granting = self.granting.lock().await;
        let change = GrantChange {
            remove: requests::grants(&request.remove)?,
            add: self.new_grants(&add.grants)?,
            relay: add.relay,
            max_sessions: requests::count(add.max_sessions),
            rate: add.rate,
        };
        let partner = match self.router.access.state().partners.get(&name) {
            Some(partner) if change == GrantChange::default() => partner.clone(),
            _ => self.router.access.grant(name, change).await?,
        };
        reply(v1::UpdatePartnerResponse { terms: Some(listings::terms(&partner)) })
    }

    async fn revoke_partner(
        &self,
        request: Request<v1::RevokePartnerRequest>,
    ) -> Reply<v1::RevokePartnerResponse> {
        let (name, mesh) = (parse(&request.get_ref().name)?, self.router.mesh.clone());
        finish(async move { mesh.revoke(name).await }).await??;
        reply(v1::RevokePartnerResponse {})
    }

    async fn issue_token(
        &self,
        request: Request<v1::IssueTokenRequest>,
    ) -> Reply<v1::IssueTokenResponse> {
        let v1::IssueTokenRequest { name, targets, bridge } = request.into_inner();
        let name = if name.is_empty() { Name::fixed("default") } else { parse(&name)? };
        requests::check_globs(&targets)?;
        let change = ClientChange { targets: Some(targets).filter(|t| !t.is_empty()), bridge };
        let token = self.router.access.token(name, change).await?;
        reply(v1::IssueTokenResponse { token: token.expose().into() })
    }

    async fn list_tokens(
        &self,
        _: Request<v1::ListTokensRequest>,
    ) -> Reply<v1::ListTokensResponse> {
        let tokens = self.router.access.state().clients.iter().map(listings::client).collect();
        reply(v1::ListTokensResponse { tokens })
    }

    async fn revoke_token(
        &self,
        request: Request<v1::RevokeTokenRequest>,
    ) -> Reply<v1::RevokeTokenResponse> {
        self.router.access.revoke_token(parse(&request.get_ref().name)?).await?;
        reply(v1::RevokeTokenResponse {})
    }

    async fn read_audit(
        &self,
        request: Request<v1::ReadAuditRequest>,
    ) -> Reply<Self::ReadAuditStream> {
        let v1::ReadAuditRequest { event, caller, service, tool, outcome, since, follow } =
            request.into_inner();
        let since = requests::time("since", since)?;
        let filter = audit::Filter { event, caller, service, tool, outcome, since };
        // What is still buffered happened before this call, so it belongs in the answer.
        self.router.telemetry.flush_audit().await;
        let records = audit::read(&self.home, filter, follow);
        self.stream(records.map(|record| match record {
            Ok(record) => Ok(v1::ReadAuditResponse { record }),
            Err(error) => Err(Status::internal(format!("the audit log cannot be read: {error}"))),
        }))
    }
}
