//! Every session has a process that nobody used before and nobody uses after.

use std::collections::HashSet;

use slotmesh_proto::v1::{ProbeServiceRequest, ServiceHealth};
use slotmesh_tests::{Route, Scratch, json, on_both_routes, procfs, rpc};

on_both_routes!(a_process_serves_one_session_only, equal_ids_do_not_cross_while_a_probe_runs);

async fn a_process_serves_one_session_only(route: Route) {
    let scratch = Scratch::new();
    let record = scratch.record();
    let site = route.serve(&["--record", &record.path], "").await;
    for text in ["first", "second", "third"] {
        let session = site.session().await;
        let call = rpc::call(1, "echo", json!({"text": text}));
        assert_eq!(rpc::text(&session.post(&call).reply().await.json()), text);
        session.close().await;
        procfs::ended(session.pid()).await;
        let sent = [rpc::initialize(0), rpc::initialized(), call].map(|sent| sent.to_string());
        assert_eq!(record.lines_of(session.pid()), sent);
    }
}

async fn equal_ids_do_not_cross_while_a_probe_runs(route: Route) {
    let scratch = Scratch::new();
    let [start, first, second] = ["start", "first", "second"].map(|name| scratch.gate(name));
    start.open();
    let site = route.serve(&["--start-gate", &start.path], "warm = 0").await;
    let (a, b) = (site.session().await, site.session().await);

    start.close();
    let mut admin = site.owner.admin().await;
    let probe = tokio::spawn(async move {
        admin.probe_service(ProbeServiceRequest { name: "fx".into() }).await
    });
    let prober = start.reached().await;
    let call_a = tokio::spawn(a.post(rpc::call(1, "wait", json!({"gate": first.path}))).reply());
    let call_b = tokio::spawn(b.post(rpc::call(1, "wait", json!({"gate": second.path}))).reply());
    let pids = HashSet::from([prober, first.reached().await, second.reached().await]);
    assert_eq!(pids.len(), 3);

    start.open();
    for (gate, call, session) in [(second, call_b, b), (first, call_a, a)] {
        gate.open();
        let response = call.await.unwrap().json();
        assert_eq!((&response["id"], rpc::pid(&response)), (&json!(1), session.pid()));
    }
    let probed = probe.await.unwrap().unwrap().into_inner().service.unwrap();
    assert_eq!(probed.health(), ServiceHealth::Healthy);
}
