//! The checks that the node makes itself, and the status that each outcome gets.

use slotmesh_tests::{Reply, Route, Scratch, Value, json, on_both_routes, rpc};

use super::serve;

on_both_routes!(
    a_request_that_fails_a_check_reaches_no_server,
    mirrored_parameters_must_match_the_body,
    a_stale_schema_is_refreshed_before_it_refuses_a_call,
    the_status_follows_the_servers_first_message
);

const VERSION: &str = "io.modelcontextprotocol/protocolVersion";

#[track_caller]
fn assert_refused(reply: &Reply, status: u16, code: i32) {
    let response = reply.assert_status(status).json();
    assert_eq!(
        (&response["id"], &response["error"]["code"]),
        (&json!(7), &json!(code)),
        "{response}"
    );
    assert_eq!(reply.header("content-type"), Some("application/json"));
}

async fn a_request_that_fails_a_check_reaches_no_server(route: Route) {
    let scratch = Scratch::new();
    let record = scratch.record();
    let (_site, client) = serve(route, &["--record", &record.path], "").await;
    let before = record.lines();
    let echo = || rpc::call(7, "echo", json!({"text": "hi"}));
    let with_meta = |key: &str, value: Value| {
        let mut request = rpc::sessionless(echo());
        request["params"]["_meta"][key] = value;
        client.post(echo()).body(request.to_string())
    };
    let read = rpc::request(7, "resources/read", json!({"uri": "fixture://note"}));
    let task = rpc::request(7, "tasks/get", json!({"taskId": "1"}));
    for (post, code) in [
        (client.post(echo()).body(echo().to_string()), -32602),
        (with_meta(VERSION, Value::Null), -32602),
        (with_meta("io.modelcontextprotocol/clientCapabilities", Value::Null), -32602),
        (with_meta(VERSION, json!("2099-01-01")), -32020),
        (client.post(echo()).without("mcp-protocol-version"), -32020),
        (client.post(echo()).header("mcp-protocol-version", rpc::SESSION_REVISION), -32020),
        (client.post(echo()).without("mcp-method"), -32020),
        (client.post(echo()).header("mcp-method", "TOOLS/CALL"), -32020),
        (client.post(echo()).without("mcp-name"), -32020),
        (client.post(echo()).header("mcp-name", "whoami"), -32020),
        (client.post(echo()).header("mcp-name", "=?base64?ZWNobw?="), -32020),
        (client.post(read).header("mcp-name", "fixture://other"), -32020),
        (client.post(task).without("mcp-name"), -32020),
    ] {
        assert_refused(&post.reply().await, 400, code);
    }

    let future =
        with_meta(VERSION, json!("2099-01-01")).header("mcp-protocol-version", "2099-01-01");
    let future = future.reply().await;
    assert_refused(&future, 400, -32022);
    let data = json!({"supported": ["2026-07-28"], "requested": "2099-01-01"});
    assert_eq!(future.json()["error"]["data"], data);

    for removed in ["initialize", "ping", "logging/setLevel", "resources/subscribe"] {
        assert_refused(
            &client.post(rpc::request(7, removed, json!({}))).reply().await,
            404,
            -32601,
        );
    }
    for body in [json!([rpc::sessionless(echo())]), rpc::response(&json!(7), json!({}))] {
        client.post(echo()).body(body.to_string()).reply().await.assert_status(400);
    }
    assert_eq!(record.lines(), before);

    let encoded = client.post(echo()).header("mcp-name", "=?base64?ZWNobw==?=");
    let served = encoded.header("mcp-session-id", "ignored").reply().await;
    assert_eq!((rpc::text(&served.json()), served.header("mcp-session-id")), ("hi", None));
}

async fn mirrored_parameters_must_match_the_body(route: Route) {
    let (_site, client) = serve(route, &[], "").await;
    for (region, header, passes) in [
        (json!("west"), Some("west"), true),
        (json!("Zürich"), Some("=?base64?WsO8cmljaA==?="), true),
        (json!("=?base64?x"), Some("=?base64?x"), true),
        (json!(42), Some("42.0"), true),
        (json!(true), Some("true"), true),
        (Value::Null, None, true),
        (json!("west"), None, false),
        (json!("west"), Some("West"), false),
        (json!("42"), Some("42.0"), false),
        (json!(9_007_199_254_740_993_u64), Some("9007199254740992"), false),
        (json!("Zürich"), Some("Zürich"), false),
        (json!("Hello"), Some("=?base64?SGVsbG8?="), false),
        (json!("Hello"), Some("=?base64?SGV!bG8=?="), false),
        (Value::Null, Some("west"), false),
    ] {
        let post = client.post(rpc::call(7, "regional", json!({"region": region})));
        let post =
            header.into_iter().fold(post, |post, value| post.header("mcp-param-region", value));
        let reply = post.reply().await;
        assert_eq!(reply.status == 200, passes, "{region} as {header:?}: {reply:?}");
        if !passes {
            assert_refused(&reply, 400, -32020);
        }
    }
}

async fn a_stale_schema_is_refreshed_before_it_refuses_a_call(route: Route) {
    let (_site, client) = serve(route, &["--page", "5"], "").await;
    let call = |header| {
        client
            .post(rpc::call(7, "regional", json!({"region": "west"})))
            .header(header, "west")
            .reply()
    };
    call("mcp-param-region").await.assert_status(200);
    client.call("mirror", json!({"header": "Zone"})).await;
    call("mcp-param-zone").await.assert_status(200);
    assert_refused(&call("mcp-param-region").await, 400, -32020);
}

async fn the_status_follows_the_servers_first_message(route: Route) {
    let site = route.serve_with("[http]\nkeep_alive = '3s'", &["--era", "both"], "").await;
    let client = site.front().http.sessionless(site.target);
    client.call("whoami", json!({})).await;
    for (code, status) in
        [(-32601, 404), (-32020, 400), (-32021, 400), (-32022, 400), (-32603, 200)]
    {
        let reply = client.post(rpc::call(7, "fail", json!({"code": code}))).reply().await;
        assert_refused(&reply, status, code);
    }

    let scratch = Scratch::new();
    let gate = scratch.gate("done");
    let mut silent = client.post(rpc::call(7, "wait", json!({"gate": gate.path}))).send().await;
    assert_eq!((silent.status, silent.header("content-type")), (200, Some("text/event-stream")));
    assert!(silent.event().await.unwrap().comment.is_some());
    gate.open();
    assert_eq!(rpc::text(&silent.message().await), "done");
}
