//! Makes, limits and revokes the bearer tokens of local clients.

use std::sync::Arc;

use super::Access;
use crate::{
    config::{Client, Origin},
    name::Name,
    secret::Secret,
    store::ChangeError,
};

/// `None` keeps a setting as it is.
#[derive(Debug, Default, PartialEq)]
pub struct ClientChange {
    pub targets: Option<Vec<String>>,
    pub bridge: Option<bool>,
}

impl Access {
    /// A client's token, made on first use.
    pub async fn token(
        self: &Arc<Self>,
        name: Name,
        change: ClientChange,
    ) -> Result<Secret, ChangeError> {
        self.change(move |state| {
            let client = state.clients.entry(name.clone()).or_insert_with(|| Client {
                token: Secret::generate("smt_"),
                targets: None,
                bridge: None,
                origin: Origin::Api,
            });
            if client.origin == Origin::Config && change != ClientChange::default() {
                return Err(ChangeError::owned_by_config("client", &name));
            }
            client.targets = change.targets.or(client.targets.take());
            client.bridge = change.bridge.or(client.bridge);
            Ok(client.token.clone())
        })
        .await
    }

    /// The token stops working, and its sessions end.
    pub async fn revoke_token(self: &Arc<Self>, name: Name) -> Result<(), ChangeError> {
        self.change(move |state| match state.clients.remove(&name).map(|client| client.origin) {
            Some(Origin::Api) => Ok(()),
            Some(Origin::Config) => Err(ChangeError::owned_by_config("client", &name)),
            None => Err(ChangeError::NotFound(format!("there is no client `{name}`"))),
        })
        .await
    }
}
