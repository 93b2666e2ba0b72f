//! Bounds a group of strangers by turning one out, so that a newcomer always gets in.

use std::{collections::HashMap, net::IpAddr, sync::Arc};

use libp2p::Multiaddr;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::mesh::address;

/// Where a connection comes from. All of an IPv6 /64 is one source, and so are all relays.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Source(Option<IpAddr>);

impl Source {
    pub fn of(address: &Multiaddr) -> Self {
        Self(address::ip_of(address).map(|ip| match ip.to_canonical() {
            IpAddr::V6(ip) => IpAddr::V6((ip.to_bits() >> 64 << 64).into()),
            v4 => v4,
        }))
    }
}

/// Resolves when its holder is turned out. Dropping it frees the place.
pub type Seat = oneshot::Receiver<()>;

pub struct Crowd {
    limit: usize,
    /// Oldest first.
    seats: Mutex<Vec<(Source, oneshot::Sender<()>)>>,
}

impl Crowd {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, seats: Mutex::default() })
    }

    /// When the crowd is full, the oldest of the largest source goes: a flood displaces itself.
    pub fn admit(&self, source: Source) -> Seat {
        let mut seats = self.seats.lock();
        seats.retain(|(_, seat)| !seat.is_closed());
        let (holder, seat) = oneshot::channel();
        seats.push((source, holder));
        if seats.len() > self.limit {
            let mut sizes = HashMap::<Source, usize>::new();
            seats.iter().for_each(|(source, _)| *sizes.entry(*source).or_default() += 1);
            let largest = sizes.values().max();
            let oldest = seats.iter().position(|(source, _)| sizes.get(source) == largest);
            seats.remove(oldest.unwrap_or_default());
        }
        seat
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    #[test]
    fn a_flood_displaces_only_itself() {
        let from = |address: String| Source::of(&address.parse().unwrap());
        let is_seated = |seat: &mut Seat| seat.try_recv() == Err(TryRecvError::Empty);
        let crowd = Crowd::new(4);
        let mut honest = crowd.admit(from("/ip4/192.0.2.1/tcp/1".into()));
        let flood = (1..100).map(|host| crowd.admit(from(format!("/ip6/2001:db8::{host}/tcp/1"))));
        let mut flood: Vec<_> = flood.collect();
        assert!(is_seated(&mut honest));
        assert_eq!(flood.iter_mut().map(is_seated).filter(|seated| *seated).count(), 3);
    }
}
