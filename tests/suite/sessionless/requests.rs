//! Requests that share one process: nothing crosses, and work goes on from one to the next.

use futures::future::join_all;
use slotmesh_tests::{Route, Scratch, Value, eventually, json, on_both_routes, rpc};

use super::serve;

on_both_routes!(
    equal_ids_and_tokens_never_cross,
    a_round_trip_for_input_finds_its_state,
    subscriptions_with_equal_ids_are_told_apart,
    a_task_is_followed_across_requests,
    a_server_cannot_make_its_call_run_twice,
    a_disconnect_cancels_only_its_own_request,
    a_log_goes_to_its_request_or_to_nobody,
    a_reader_that_stalls_does_not_hold_up_the_others
);

const SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";

fn with_meta(mut request: Value, key: &str, value: &str) -> Value {
    request["params"]["_meta"][key] = value.into();
    request
}

async fn equal_ids_and_tokens_never_cross(route: Route) {
    let (_site, client) = serve(route, &[], "").await;
    let scratch = Scratch::new();
    let gate = scratch.gate("all-in-flight");
    let streams = join_all((1..=20).map(|steps| {
        let call = rpc::call("same", "progress", json!({"steps": steps, "gate": gate.path}));
        client.post(with_meta(call, "progressToken", "token")).send()
    }))
    .await;
    gate.open();
    for (steps, stream) in (1..).zip(streams) {
        let mut messages = stream.rest().await.messages();
        let response = messages.pop().unwrap();
        assert_eq!((&response["id"], rpc::pid(&response)), (&json!("same"), gate.reached().await));
        let own =
            (1..=steps).map(|n| json!({"progressToken": "token", "progress": n, "total": steps}));
        let params: Vec<_> = messages.iter().map(|message| message["params"].clone()).collect();
        assert_eq!(params, own.collect::<Vec<_>>());
    }
}

async fn a_round_trip_for_input_finds_its_state(route: Route) {
    let (_site, client) = serve(route, &[], "").await;
    let asked = client.try_call("confirm", json!({})).await;
    assert_eq!(asked["result"]["resultType"], "input_required");
    let answers = json!({"confirm": {"action": "accept", "content": {"ok": true}}});
    let state = &asked["result"]["requestState"];
    let retry = json!({"name": "confirm", "requestState": state, "inputResponses": answers});
    assert_eq!(rpc::parse(rpc::text(&client.request("tools/call", retry).await)), answers);
}

async fn subscriptions_with_equal_ids_are_told_apart(route: Route) {
    let (_site, client) = serve(route, &[], "").await;
    let mut streams = Vec::new();
    for id in [json!(1), json!(1), json!("1")] {
        let filter = json!({"notifications": {"toolsListChanged": true}});
        let mut stream =
            client.post(rpc::request(id.clone(), "subscriptions/listen", filter)).send().await;
        let acknowledged = stream.message().await;
        assert_eq!(acknowledged["method"], "notifications/subscriptions/acknowledged");
        assert_eq!(acknowledged["params"]["_meta"][SUBSCRIPTION], id);
        streams.push((id, stream));
    }
    drop(streams.remove(0));
    let two_left = async || client.call("subscriptions", json!({})).await == "2";
    eventually("the closed subscription to end", two_left).await;

    let change = client.post(rpc::call(1, "add_tool", json!({"name": "new"}))).reply().await;
    assert_eq!(change.messages().len(), 1);
    for (id, mut stream) in streams {
        let params = json!({"_meta": {SUBSCRIPTION: id}});
        assert_eq!(
            stream.message().await,
            rpc::notification("notifications/tools/list_changed", params)
        );
    }
}

async fn a_task_is_followed_across_requests(route: Route) {
    let (_site, client) = serve(route, &[], "").await;
    let scratch = Scratch::new();
    let gate = scratch.gate("done");
    let start = async || {
        let created = client.try_call("task", json!({"gate": gate.path})).await;
        json!({"taskId": created["result"]["taskId"]})
    };
    let status = async |task: &Value| {
        client.request("tasks/get", task.clone()).await["result"]["status"].take()
    };
    let (kept, cancelled) = (start().await, start().await);
    assert_eq!(status(&kept).await, "working");
    client.request("tasks/cancel", cancelled.clone()).await;
    gate.open();
    assert_eq!([status(&kept).await, status(&cancelled).await], ["completed", "cancelled"]);
}

async fn a_disconnect_cancels_only_its_own_request(route: Route) {
    let scratch = Scratch::new();
    let (record, left, stays) = (scratch.record(), scratch.gate("left"), scratch.gate("stays"));
    let (_site, client) = serve(route, &["--record", &record.path], "").await;
    let [leaving, staying] = [&left, &stays].map(|gate| {
        tokio::spawn(client.post(rpc::call(1, "wait", json!({"gate": gate.path}))).reply())
    });
    assert_eq!(left.reached().await, stays.reached().await);

    leaving.abort();
    let cancellation = record.received("notifications/cancelled").await;
    let request = record.lines().into_iter().find(|line| line.contains(&left.path)).unwrap();
    assert_eq!(cancellation["params"]["requestId"], rpc::parse(&request)["id"]);
    stays.open();
    assert_eq!(rpc::text(&staying.await.unwrap().json()), "done");
    client.call("whoami", json!({})).await;
    assert_eq!(record.lines().iter().filter(|line| line.contains("cancelled")).count(), 1);
}

async fn a_log_goes_to_its_request_or_to_nobody(route: Route) {
    let (_site, client) = serve(route, &[], "").await;
    let wanting_logs =
        |call| client.post(with_meta(call, "io.modelcontextprotocol/logLevel", "info"));
    let log = || rpc::call(1, "log", json!({"text": "a line"}));
    assert_eq!(wanting_logs(log()).reply().await.messages()[0]["params"]["data"], "a line");
    assert_eq!(client.post(log()).reply().await.messages().len(), 1);

    let scratch = Scratch::new();
    let gate = scratch.gate("done");
    let other =
        tokio::spawn(wanting_logs(rpc::call(1, "wait", json!({"gate": gate.path}))).reply());
    gate.reached().await;
    assert_eq!(wanting_logs(log()).reply().await.messages().len(), 1);
    gate.open();
    assert_eq!(other.await.unwrap().messages().len(), 1);
}

async fn a_reader_that_stalls_does_not_hold_up_the_others(route: Route) {
    let scratch = Scratch::new();
    let record = scratch.record();
    let (_site, client) = serve(route, &["--record", &record.path], "").await;
    let flood = rpc::call(1, "flood", json!({"count": 100_000, "bytes": 50_000}));
    let stalled = client.post(with_meta(flood, "progressToken", "token")).send().await;
    record.received("notifications/cancelled").await;
    assert_eq!(client.call("echo", json!({"text": "through"})).await, "through");
    assert!(stalled.rest().await.error().contains("stopped reading"));
}

async fn a_server_cannot_make_its_call_run_twice(route: Route) {
    let scratch = Scratch::new();
    let record = scratch.record();
    let site = route.serve(&["--era", "both", "--record", &record.path], "").await;
    let (client, hub) =
        (site.front().http.sessionless(site.target), site.front().session("").await);
    let pid = client.call("whoami", json!({})).await;
    // The node's own codes for a request that never reached the server.
    for code in [-31404, -31503] {
        assert_eq!(client.try_call("fail", json!({"code": code})).await["error"]["code"], code);
        let call = json!({"service": site.target, "tool": "fail", "arguments": {"code": code}});
        assert_eq!(hub.try_call("call_tool", call).await["result"]["isError"], true);
    }
    assert_eq!(record.lines().iter().filter(|line| line.contains(r#""fail""#)).count(), 4);
    assert_eq!(client.call("whoami", json!({})).await, pid);
}
