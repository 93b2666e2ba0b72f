//! Every session has a process that nobody used before and nobody uses after.

use slotmesh_tests::{Route, Scratch, json, on_both_routes, procfs, rpc};

on_both_routes!(a_process_serves_one_session_only);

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
