//! An upstream that fails: every request still gets an answer that says why.

use slotmesh_tests::{Route, TestNode, assert_contains, eventually, json, on_both_routes, rpc};

use super::{
    mock::{Held, Upstream, answer, idless, reply, with_sessions, with_streams},
    serve,
};

on_both_routes!(a_restarted_upstream_ends_the_session_so_that_the_client_starts_anew);

async fn a_restarted_upstream_ends_the_session_so_that_the_client_starts_anew(route: Route) {
    let upstream = Upstream::start(with_sessions).await;
    let site = serve(route, upstream.service("")).await;
    for forgotten in [
        answer(404, &[], "Not Found"),
        reply(404, idless(-32001, "Session not found")),
        reply(400, idless(-32000, "Bad Request: No valid session ID provided")),
    ] {
        let session = site.session().await;
        let call = tokio::spawn(session.post(rpc::call(1, "work", json!({}))).reply());
        upstream.next("tools/call").await.answer(forgotten);
        let refusal = call.await.unwrap();
        assert_contains!(refusal.assert_status(404).error(), "ended the session");
        eventually("the session to end", async || session.has_ended().await).await;
    }
}

#[tokio::test]
async fn a_restart_is_noticed_on_the_servers_own_stream() {
    let upstream = Upstream::start(with_streams).await;
    let node = TestNode::start(&upstream.service("")).await;
    let session = node.session("fx").await;
    let mut listener = session.listen().await;
    drop(upstream.next("GET").await.stream());
    upstream.next("GET").await.answer(answer(404, &[], ""));
    assert_eq!(listener.try_message().await, None);
    assert!(session.has_ended().await);
}

#[tokio::test]
async fn a_failed_request_gets_an_error_and_the_session_lives_on() {
    let upstream = Upstream::start(with_sessions).await;
    let node = TestNode::start(&upstream.service("")).await;
    let session = node.session("fx").await;
    type Failure = fn(Held);
    let failures: [(Failure, &str); 11] = [
        (drop, "connection to the upstream broke"),
        (|held| drop(held.stream()), "closed the stream before its reply"),
        (|held| held.answer(answer(202, &[], "")), "no JSON-RPC reply"),
        (|held| held.answer(answer(200, &[], "<html>")), "no JSON-RPC reply"),
        (|held| held.answer(answer(502, &[], "<html>")), "502 Bad Gateway"),
        (|held| held.answer(reply(400, idless(-32600, "its own words"))), "its own words"),
        (|held| held.answer(reply(200, idless(-32700, "its own words"))), "its own words"),
        (
            |held| held.answer(reply(200, r#"{"jsonrpc":"2.0","id":"other","result":{}}"#)),
            "no JSON-RPC reply",
        ),
        (
            |held| held.answer(reply(200, r#"{"jsonrpc":"2.0","id":1,"result":NaN}"#)),
            "reply cannot be read",
        ),
        (
            |held| {
                let error = held.seen.error(-32603, "its own words");
                held.answer(reply(500, error));
            },
            "its own words",
        ),
        (
            |held| {
                let error = held.seen.error(-32601, "its own words");
                held.answer(reply(404, error));
            },
            "its own words",
        ),
    ];
    for (fail, cause) in failures {
        let call = tokio::spawn(session.post(rpc::call(1, "work", json!({}))).reply());
        fail(upstream.next("tools/call").await);
        let response = call.await.unwrap().json();
        assert_contains!(rpc::error(&response), cause);
        assert_eq!(response["id"], 1);
    }
    assert!(!session.has_ended().await);
}

#[tokio::test]
async fn a_stream_that_cannot_be_resumed_fails_its_request() {
    let upstream = Upstream::start(with_sessions).await;
    let node = TestNode::start(&upstream.service("")).await;
    let call = node.session("fx").await.start("work", json!({}));
    upstream.next("tools/call").await.stream().write("id: a\ndata:\n\n").await;
    assert_contains!(rpc::error(&call.await.unwrap()), "closed the stream before its reply");
}

#[tokio::test]
async fn a_message_over_the_limit_ends_the_session() {
    let upstream = Upstream::start(with_sessions).await;
    let config = format!("[node]\nmax_message_size = '64KiB'\n{}", upstream.service(""));
    let node = TestNode::start(&config).await;
    for line in [None, Some("x"), Some("data: x\n")] {
        let session = node.session("fx").await;
        let call = session.start("work", json!({}));
        let held = upstream.next("tools/call").await;
        match line {
            None => held.finish(&"x".repeat(70_000)),
            Some(line) => {
                let stream = held.stream();
                stream.write(line.repeat(70_000)).await;
                stream.disconnected().await;
            }
        }
        assert_contains!(rpc::error(&call.await.unwrap()), "max_message_size");
        assert!(session.has_ended().await);
    }
}

#[tokio::test]
async fn a_notification_that_is_lost_ends_the_session_but_one_that_is_refused_does_not() {
    let upstream = Upstream::start(|seen| match seen.what.as_str() {
        "notifications/unknown" => Some(reply(400, idless(-32600, "unknown"))),
        "notifications/lost" => Some(answer(502, &[], "")),
        _ => with_sessions(seen),
    })
    .await;
    let node = TestNode::start(&upstream.service("")).await;
    let session = node.session("fx").await;
    session.tell(rpc::notification("notifications/unknown", json!({}))).await;
    assert!(!session.has_ended().await);
    session.tell(rpc::notification("notifications/lost", json!({}))).await;
    eventually("the session to end", async || session.has_ended().await).await;
}

#[tokio::test]
async fn an_upstream_that_never_answers_is_given_up_at_the_start_timeout() {
    let upstream = Upstream::start(|_| None).await;
    let node = TestNode::start(&upstream.service("start_timeout = '300ms'")).await;
    assert_contains!(node.health_becomes("fx", "unhealthy").await["reason"], "start_timeout");
    upstream.next("initialize").await.disconnected().await;
}
