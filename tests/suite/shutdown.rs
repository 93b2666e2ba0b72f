//! Stopping a node: the drain lets calls finish, and no signal leaves a process behind.

use futures::future::join_all;
use slotmesh_tests::{
    Gate, Route, Scratch, Signal, TestNode, assert_contains, eventually, json, on_both_routes,
    procfs::{self, Process},
    rpc, service,
};

on_both_routes!(
    a_large_last_reply_leaves_before_the_node_does,
    sigint_and_sigterm_let_calls_finish_and_leave_nothing,
    sigkill_leaves_nothing,
    a_call_that_outlasts_the_drain_gets_an_error,
    a_draining_front_closes_streams_and_refuses_new_work,
);

#[derive(Clone, Copy)]
enum Aim {
    Node,
    Group,
}

impl Aim {
    fn signal(self, node: &mut TestNode, signal: Signal) {
        match self {
            Self::Node => node.signal(signal),
            Self::Group => node.signal_group(signal),
        }
    }
}

async fn draining(node: &TestNode) {
    let refuses = async || node.http.get("/readyz").reply().await.status == 503;
    eventually("the drain to begin", refuses).await;
}

async fn sigint_and_sigterm_let_calls_finish_and_leave_nothing(route: Route) {
    let case = async |(signal, aim): (Signal, Aim)| {
        let scratch = Scratch::new();
        let gate = scratch.gate("finish");
        let mut site = route.serve(&[], "").await;
        let (session, _idle) = (site.session().await, site.session().await);
        session.call("helper", json!({"kind": "daemon"})).await;
        let call = session.busy_until(&gate).await;
        let tree = site.owner.descendants();

        aim.signal(&mut site.owner, signal);
        draining(&site.owner).await;
        gate.open();
        assert_eq!(rpc::text(&call.await.unwrap()), "done");
        assert!(site.owner.exited().await.success());
        let left: Vec<_> = tree.into_iter().filter(Process::is_running).collect();
        assert!(left.is_empty(), "{signal:?} left {left:?}");
    };
    let cases = [Signal::INT, Signal::TERM].map(|s| [(s, Aim::Node), (s, Aim::Group)]);
    join_all(cases.into_iter().flatten().map(case)).await;
}

async fn sigkill_leaves_nothing(route: Route) {
    let case = async |aim: Aim| {
        let mut site = route.serve(&[], "").await;
        let session = site.session().await;
        for kind in ["child", "setsid", "daemon"] {
            session.call("helper", json!({"kind": kind})).await;
        }
        session.call("hang", json!({})).await;
        let tree = site.owner.descendants();
        assert!(tree.len() >= 5, "{tree:?}");

        aim.signal(&mut site.owner, Signal::KILL);
        eventually("every descendant to end", async || !tree.iter().any(Process::is_running)).await;
    };
    join_all([Aim::Node, Aim::Group].map(case)).await;
}

async fn a_call_that_outlasts_the_drain_gets_an_error(route: Route) {
    let scratch = Scratch::new();
    let mut site = route.serve_with("[node]\ndrain_timeout = '300ms'", &[], "").await;
    let call = site.session().await.busy_until(&scratch.gate("never")).await;
    site.owner.stop().await;
    assert_contains!(rpc::error(&call.await.unwrap()), "drain_timeout");
}

async fn a_draining_front_closes_streams_and_refuses_new_work(route: Route) {
    let scratch = Scratch::new();
    let gate = scratch.gate("finish");
    let mut site = route.serve(&[], "").await;
    let ((_listener, mut stream), session) = (site.attended().await, site.session().await);
    let call = session.busy_until(&gate).await;

    site.guest.as_mut().unwrap_or(&mut site.owner).signal(Signal::TERM);
    draining(site.front()).await;
    assert_eq!(stream.try_message().await, None);
    assert_contains!(site.open().await.unwrap_err().assert_status(503).error(), "stopping");
    rpc::error(&session.try_call("echo", json!({"text": "too late"})).await);
    site.front().http.get("/healthz").reply().await.assert_status(200);
    let status = site.front().try_cli(&["status", "--json"]).await;
    assert!(!status.status.success() && rpc::parse(&status.stdout)["draining"] == true);

    gate.open();
    assert_eq!(rpc::text(&call.await.unwrap()), "done");
    assert!(site.guest.as_mut().unwrap_or(&mut site.owner).exited().await.success());
    procfs::ended(session.pid()).await;
}

#[tokio::test]
async fn a_drain_still_carries_the_answers_that_a_call_needs() {
    let mut node = TestNode::start(&service("fx", &[], "")).await;
    let session = node.session("fx").await;
    let ask = rpc::call(1, "ask", json!({"method": "roots/list", "params": {}}));
    let mut call = session.post(ask).send().await;
    let question = call.message().await;

    node.signal(Signal::TERM);
    draining(&node).await;
    session.tell(rpc::response(&question["id"], json!({"roots": []}))).await;
    assert_contains!(rpc::text(&call.message().await), r#""roots":[]"#);
    assert!(node.exited().await.success());
}

async fn a_large_last_reply_leaves_before_the_node_does(route: Route) {
    const BYTES: usize = 9_000_000;
    let scratch = Scratch::new();
    let gate = scratch.gate("finish");
    let mut site = route.serve(&[], "").await;
    let (session, stubborn) = (site.session().await, site.session().await);
    stubborn.call("hang", json!({})).await;
    let call = rpc::call(1, "big", json!({"bytes": BYTES, "gate": gate.path}));
    let call = tokio::spawn(session.post(call).send());
    gate.reached().await;

    site.owner.signal(Signal::TERM);
    draining(&site.owner).await;
    gate.open();
    // The client reads nothing for the seconds that the node needs to end this server.
    procfs::ended(stubborn.pid()).await;
    assert_eq!(rpc::text(&call.await.unwrap().rest().await.json()).len(), BYTES);
    assert!(site.owner.exited().await.success());
}

#[tokio::test]
async fn a_drain_closes_feeds_and_subscriptions_but_finishes_shared_calls() {
    let scratch = Scratch::new();
    let gates = ["bridge", "sessionless"].map(|name| scratch.gate(name));
    let mut node = TestNode::start(&service("fx", &["--era", "both"], "")).await;
    let client = node.http.sessionless("fx");
    let listen = rpc::request(7, "subscriptions/listen", json!({"notifications": {}}));
    let subscription = client.post(listen).send().await;
    let (legacy, feed) = (node.http.listen("/sse/fx"), node.http.listen("/bridge/fx"));
    let (legacy, feed) = (legacy.send().await, feed.send().await);
    let [first, second] = gates.each_ref().map(|g| rpc::call(1, "wait", json!({"gate": g.path})));
    let calls = [node.http.post("/bridge/fx", first), client.post(second)];
    let calls = calls.map(|call| tokio::spawn(call.reply()));
    join_all(gates.iter().map(Gate::reached)).await;

    node.signal(Signal::TERM);
    assert_eq!(subscription.rest().await.json()["id"], 7);
    legacy.rest().await.assert_status(200);
    gates.iter().for_each(Gate::open);
    for call in calls {
        assert_eq!(rpc::text(&call.await.unwrap().json()), "done");
    }
    feed.rest().await.assert_status(200);
    assert!(node.exited().await.success());
}

#[tokio::test]
async fn a_second_signal_cuts_the_drain_short() {
    let scratch = Scratch::new();
    let mut site = Route::Local.serve_with("[node]\ndrain_timeout = '1h'", &[], "").await;
    let session = site.session().await;
    let call = session.busy_until(&scratch.gate("never")).await;
    site.owner.signal(Signal::INT);
    draining(&site.owner).await;

    site.owner.stop().await;
    rpc::error(&call.await.unwrap());
    assert!(!procfs::is_running(session.pid()));
}
