//! One task for each partner's node, which keeps it connected and its catalogue current.

use std::{collections::HashMap, sync::Arc, time::SystemTime};

use slotmesh_proto::v1::{
    mesh_request::{Kind, Watch},
    mesh_update::Node,
};
use tokio::time::{Duration, Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{
    address::{self, Route},
    catalogue::{Catalogue, MAX_UPDATE},
    context::Context,
    link::Link,
    pairing,
    remote::{Presence, Remote},
};
use crate::{
    access::State,
    config::{Origin, Peer},
    name::Name,
    secret,
};

const SOON: Duration = Duration::from_millis(100);
/// The longest pause between tries, which is how late a partner's return may be noticed.
const RETRY: Duration = Duration::from_secs(5);
/// The same for what nobody is waiting on: a direct path, or a revoked node.
const RARELY: Duration = Duration::from_secs(600);
/// A link that lasts this long was a success, and one that has been second best for so long goes.
const SETTLED: Duration = Duration::from_secs(5);
/// Long sessions keep old circuits open, and each try at a direct path would add one.
const MAX_CIRCUITS: usize = 4;

/// Why a node is kept connected.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Duty {
    Partner(Name),
    Farewell,
}

/// Starts and stops keepers as partners come and go.
pub async fn run(context: Arc<Context>) {
    let mut access = context.access.watch();
    let mut keepers = HashMap::new();
    loop {
        let state = access.borrow_and_update().clone();
        let partners = state.partners.iter().flat_map(|(name, partner)| {
            partner.peers.iter().map(|peer| (peer.id, Duty::Partner(name.clone())))
        });
        let revoked = state.farewells().map(|(peer, _)| (peer.id, Duty::Farewell));
        // One file may serve every replica, so it can name this node too.
        let duties = partners.chain(revoked).filter(|(id, _)| *id != context.id);
        let mut earlier = std::mem::take(&mut keepers);
        for (id, duty) in duties {
            let keeper = earlier.remove(&(id, duty.clone())).unwrap_or_else(|| {
                let keeper = Keeper { context: context.clone(), remote: context.remotes.get(id) };
                AbortOnDropHandle::new(tokio::spawn(keeper.run(duty.clone())))
            });
            keepers.insert((id, duty), keeper);
        }
        for ((id, _), keeper) in earlier {
            keeper.abort();
            context.remotes.get(id).update(|now| (now.online, now.catalogue) = Default::default());
        }
        if access.changed().await.is_err() {
            return;
        }
    }
}

struct Keeper {
    context: Arc<Context>,
    remote: Arc<Remote>,
}

impl Keeper {
    async fn run(self, duty: Duty) {
        match duty {
            Duty::Partner(name) => {
                tokio::join!(self.connect(RETRY), self.follow(&name), self.reserve(), self.tidy());
            }
            Duty::Farewell => drop(tokio::join!(self.connect(RARELY), self.take_leave())),
        }
    }

    /// Dials whenever there is no responsive link, and now and then while there is only a relayed
    /// one: each new circuit is another try at punching a hole.
    async fn connect(&self, longest_pause: Duration) {
        let route = |now: &Presence| now.responsive().map(|link| link.route == Route::Relayed);
        let mut retry = Backoff::new(SOON, longest_pause);
        loop {
            let (relayed, since) = (route(&self.remote.presence()), Instant::now());
            let changed = self.remote.until(|now| (route(now) != relayed).then_some(()));
            let dialling = async {
                match relayed {
                    None => self.dial_until_linked(&mut retry).await,
                    Some(true) => self.seek_direct_path().await,
                    Some(false) => std::future::pending().await,
                }
            };
            tokio::select! {
                () = changed => {}
                () = dialling => {}
            }
            match relayed {
                Some(_) if since.elapsed() > SETTLED => retry.reset(),
                Some(_) if route(&self.remote.presence()).is_none() => self.pause(&mut retry).await,
                _ => {}
            }
        }
    }

    async fn dial_until_linked(&self, retry: &mut Backoff) {
        loop {
            match self.peer(&self.context.access.state()) {
                Some(peer) if !peer.addresses.is_empty() => {
                    if let Err(cause) = self.context.network.dial(&peer).await {
                        self.remote.note_error(&cause);
                    }
                    self.pause(retry).await;
                }
                _ => self.readdressed().await,
            }
        }
    }

    async fn seek_direct_path(&self) {
        let mut retry = Backoff::new(Duration::from_secs(2), RARELY);
        loop {
            retry.wait().await;
            if self.remote.presence().links.len() < MAX_CIRCUITS
                && let Some(peer) = self.peer(&self.context.access.state())
            {
                // The relayed link goes on serving either way.
                let _ = self.context.network.dial(&peer).await;
            }
        }
    }

    /// Waits before the next dial, but not long if a caller is waiting or the addresses change.
    async fn pause(&self, retry: &mut Backoff) {
        tokio::select! {
            () = retry.wait() => {}
            () = self.remote.wanted.notified() => sleep(SOON).await,
            () = self.readdressed() => {}
        }
    }

    async fn readdressed(&self) {
        let mut access = self.context.access.watch();
        let known = self.peer(&access.borrow());
        let _ = access.wait_for(|state| self.peer(state) != known).await;
    }

    fn peer(&self, state: &State) -> Option<Peer> {
        let id = &self.remote.id;
        match state.partner_of(id) {
            Some(name) => {
                state.partners.get(name)?.peers.iter().find(|peer| peer.id == *id).cloned()
            }
            None => state.farewell(id).map(|(peer, _)| peer.clone()),
        }
    }

    /// Watches the node's catalogue, on whichever link is best.
    async fn follow(&self, name: &Name) {
        let mut retry = Backoff::new(SOON, RETRY);
        loop {
            let link = self.remote.until(|now| now.best().cloned()).await;
            let replaced = |now: &Presence| now.best().is_none_or(|best| best.id != link.id);
            let failure = tokio::select! {
                biased;
                () = self.remote.until(|now| replaced(now).then_some(())) => None,
                Err(cause) = self.watch(name, link.clone(), &mut retry) => Some(cause),
            };
            let now = self.remote.presence();
            if now.links.is_empty() || !replaced(&now) {
                self.remote.update(|now| now.online = false);
                if now.online {
                    tracing::info!(partner = %name, peer = %self.remote.id, "a partner is offline");
                }
            }
            if let Some(cause) = failure {
                self.remote.note_error(&cause.to_string());
                tokio::select! {
                    () = retry.wait() => {}
                    () = self.remote.until(|now| replaced(now).then_some(())) => {}
                }
            }
        }
    }

    async fn watch(&self, name: &Name, link: Arc<Link>, retry: &mut Backoff) -> anyhow::Result<()> {
        let relayed = link.route == Route::Relayed;
        let mut channel = link.open(self.remote.stall_timeout).await?;
        channel.set_movable();
        let answer = channel.ask(Kind::Watch(Watch {})).await?;
        answer.map_err(|refusal| anyhow::anyhow!("it answers: {refusal}"))?;
        let mut catalogue = Catalogue::default();
        loop {
            let update = channel.reader.read(MAX_UPDATE).await?;
            let Some(node) = catalogue.apply(update)? else { continue };
            self.learn(name, &node).await;
            if !self.remote.presence().online {
                tracing::info!(partner = %name, peer = %self.remote.id, relayed, "a partner is online");
            }
            let current = Arc::new(catalogue.clone());
            self.remote.update(|now| (now.online, now.catalogue) = (true, current));
            retry.reset();
            // However fast a partner sends changes, they cost little time and few writes.
            sleep(SOON).await;
        }
    }

    /// Stores the node's addresses and its offer to relay, if they are news.
    async fn learn(&self, name: &Name, node: &Node) {
        let peer = Peer { id: self.remote.id, addresses: address::decode(&node.addresses) };
        // A relay sees who this node's other partners are, so a guest cannot make itself one.
        let is_guest = self.context.access.state().invites.contains_key(name);
        let use_relay = node.relay && !is_guest;
        let is_news = self.remote.is_partner_with(|stored| {
            let same = stored.use_relay == use_relay && stored.peers.contains(&peer);
            stored.origin == Origin::Api && !same
        });
        if is_news
            && let Err(cause) = self.context.access.learn(peer.id, peer.addresses, use_relay).await
        {
            tracing::error!(partner = %name, %cause, "cannot store a partner's addresses");
        }
    }

    /// Holds a reservation for as long as the node is this one's relay.
    async fn reserve(&self) {
        let mut access = self.context.access.watch();
        let id = &self.remote.id;
        let is_relay = |state: &Arc<State>| {
            state
                .partner_of(id)
                .and_then(|name| state.partners.get(name))
                .is_some_and(|p| p.use_relay)
        };
        while access.wait_for(is_relay).await.is_ok() {
            let holding = async {
                let mut retry = Backoff::new(SOON, RETRY);
                loop {
                    let direct = |now: &Presence| {
                        now.best().filter(|link| link.route != Route::Relayed).cloned()
                    };
                    let (link, since) = (self.remote.until(direct).await, Instant::now());
                    let cause = self.context.network.reserve(*id, &link.address).await;
                    self.remote.note_error(&format!("no relay reservation: {cause}"));
                    if since.elapsed() > SETTLED {
                        retry.reset();
                    }
                    retry.wait().await;
                }
            };
            tokio::select! {
                () = holding => {}
                _ = access.wait_for(|state| !is_relay(state)) => {}
            }
            // Closing its connection is the only safe way to give up a reservation: libp2p panics
            // if the listener goes while a renewal is under way.
            if self.remote.is_partner() {
                for link in self.remote.presence().links {
                    self.context.network.close(link.id).await;
                }
            }
        }
    }

    /// Closes idle links that a better one has replaced. Only one of the two nodes does, or each
    /// might close the link that the other keeps.
    async fn tidy(&self) {
        if self.context.id > self.remote.id {
            return;
        }
        loop {
            self.remote.until(|now| (now.links.len() > 1).then_some(())).await;
            sleep(SETTLED).await;
            let now = self.remote.presence();
            let Some(best) = now.responsive().filter(|best| best.since.elapsed() >= SETTLED) else {
                continue;
            };
            // Any direct link may be the one with the reservation or the circuits.
            let relays = self.remote.circuits.count() > 0
                || self.remote.is_partner_with(|partner| partner.relay || partner.use_relay);
            for link in now.links.iter().filter(|link| link.id != best.id) {
                let spare = link.route == Route::Relayed || !relays;
                if spare && link.is_idle() && link.since.elapsed() >= SETTLED {
                    self.context.network.close(link.id).await;
                }
            }
        }
    }

    /// Tells a revoked node so when it next connects, or gives up when the farewell expires.
    async fn take_leave(&self) {
        let state = self.context.access.state();
        let Some((_, expires)) = state.farewell(&self.remote.id) else { return };
        let telling = async {
            let mut retry = Backoff::new(SOON, RETRY);
            loop {
                self.remote.until(|now| now.best().map(drop)).await;
                if pairing::say_farewell(&self.context, &self.remote).await {
                    return;
                }
                retry.wait().await;
            }
        };
        let lasts = expires.duration_since(SystemTime::now()).unwrap_or_default();
        if timeout(lasts, telling).await.is_err()
            && let Err(cause) = self.context.access.settle_farewell(self.remote.id).await
        {
            tracing::error!(%cause, "cannot forget a revoked node");
        }
    }
}

/// Pauses that double, each cut by a random part so that two nodes fall out of step.
struct Backoff {
    first: Duration,
    next: Duration,
    longest: Duration,
}

impl Backoff {
    fn new(first: Duration, longest: Duration) -> Self {
        Self { first, next: first, longest }
    }

    fn reset(&mut self) {
        self.next = self.first;
    }

    async fn wait(&mut self) {
        let [jitter] = secret::random();
        let pause = self.next - self.next * jitter.into() / 512;
        self.next = self.longest.min(self.next * 2);
        sleep(pause).await;
    }
}
