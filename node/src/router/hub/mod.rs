//! The node's own MCP server: three tools that find, describe and call every other tool.

mod describe;
mod search;
mod sessions;
mod tools;

use std::sync::Arc;

use futures::future::BoxFuture;
use rmcp::ServiceExt;

use self::tools::Hub;
use crate::{
    access::Caller,
    endpoint::ServerWire,
    router::Router,
    session::{Backend, End},
};

/// Serves one session. The sessions that its calls open end with it.
///
/// The future is boxed because it opens sessions through the router that started it.
pub fn serve(router: Arc<Router>, caller: Caller, backend: Backend) -> BoxFuture<'static, ()> {
    let Backend { input, output, control, lease } = backend;
    Box::pin(async move {
        let hub = Hub::new(router, caller);
        // Held until the session has its reason, which a closed output would decide otherwise.
        let wire = ServerWire::new(input, output.clone());
        let serve = async {
            if let Ok(server) = hub.serve(wire).await {
                let _ = server.waiting().await;
            }
        };
        tokio::select! {
            _ = control.ended() => {}
            () = serve => drop(control.end(End::closed())),
        }
        drop((output, lease));
    })
}
