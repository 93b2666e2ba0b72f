//! The gRPC client of a node's admin socket.

use hyper_util::rt::TokioIo;
use slotmesh_proto::v1::admin_client::AdminClient;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

use crate::TestNode;

impl TestNode {
    pub async fn admin_channel(&self) -> Channel {
        let socket = self.home().join("admin.sock");
        let connect = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { UnixStream::connect(socket).await.map(TokioIo::new) }
        });
        Endpoint::from_static("http://localhost").connect_with_connector(connect).await.unwrap()
    }

    pub async fn admin(&self) -> AdminClient<Channel> {
        AdminClient::new(self.admin_channel().await)
    }
}
