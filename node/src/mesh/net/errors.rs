//! libp2p's errors, in words for an operator.

use std::error::Error;

use libp2p::{Multiaddr, swarm::DialError};

use crate::mesh::address;

pub fn describe(error: &DialError) -> String {
    match error {
        DialError::Transport(failures) => {
            let describe =
                |(address, error): &(Multiaddr, libp2p::TransportError<std::io::Error>)| {
                    let via =
                        if address::relay_of(address).is_some() { "the relay at " } else { "" };
                    format!("{via}{}: {}", address::socket_of(address), root_cause(error))
                };
            failures.iter().take(2).map(describe).collect::<Vec<_>>().join("; ")
        }
        DialError::WrongPeerId { address, obtained } => {
            format!("{}: another node is there ({obtained})", address::socket_of(address))
        }
        DialError::NoAddresses | DialError::LocalPeerId { .. } => {
            "its address is this node's own".into()
        }
        other => root_cause(other),
    }
}

/// libp2p wraps an error in layers that add nothing for a reader.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| (*error).source());
    let root = causes.map(ToString::to_string).filter(|text| !text.is_empty()).last();
    root.unwrap_or_default().trim_end_matches('.').into()
}
