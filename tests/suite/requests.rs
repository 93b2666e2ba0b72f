//! Odd and bad HTTP requests to a session.

use http::Method;
use slotmesh_tests::{Route, Scratch, TestNode, Value, assert_contains, json, rpc, service};

#[tokio::test]
async fn a_pretty_printed_body_reaches_the_server_as_one_line() {
    let scratch = Scratch::new();
    let record = scratch.record();
    let site = Route::Local.serve(&["--record", &record.path], "").await;
    let session = site.session().await;

    let call = rpc::call(1, "echo", json!({"text": "two\nlines  apart\u{2028}"}));
    let pretty = format!("\n{call:#}\n").replace('\n', "\r\n");
    assert_eq!(rpc::text(&session.post(pretty).reply().await.json()), "two\nlines  apart\u{2028}");
    let lines = record.lines_of(session.pid());
    assert_eq!(lines.len(), 3, "{lines:?}");
    assert!(!lines[2].contains('\r'));
    assert_eq!(rpc::parse(&lines[2]), call);
}

#[tokio::test]
async fn a_body_that_is_not_one_message_reaches_no_server() {
    let scratch = Scratch::new();
    let record = scratch.record();
    let site = Route::Local.serve(&["--record", &record.path], "warm = 0").await;
    let session = site.session().await;
    let starts = record.starts();

    let call = rpc::call(1, "echo", json!({"text": "TEXT"})).to_string();
    let nested = |open: &str, close: &str| {
        call.replace(r#""TEXT""#, &format!("{}0{}", open.repeat(100_000), close.repeat(100_000)))
    };
    let texts = [
        format!("{call}{call}"),
        format!("{call}\n{call}"),
        format!("{call},"),
        call[..call.len() - 1].into(),
        call.replace("TEXT", "a\nb"),
        call.replace(r#""TEXT""#, "NaN"),
        nested("[", "]"),
        nested(r#"{"a":"#, "}"),
        "[".repeat(100_000),
        format!("[{call},7]"),
    ];
    let plain = ["", " ", "null", "7", "{}", "[]", r#"{"jsonrpc":"2.0","id":1,"method":7}"#];
    let not_utf8 = call.bytes().map(|byte| if byte == b'X' { 0xff } else { byte }).collect();
    let bodies = texts.into_iter().chain(plain.map(Into::into)).map(String::into_bytes);
    for body in bodies.chain([not_utf8]) {
        let shown = format!("{:.100}", String::from_utf8_lossy(&body));
        for post in [session.post(""), session.http.post(&session.path, "")] {
            let reply = post.body(body.clone()).reply().await;
            assert_eq!(reply.status, 400, "{shown}: {reply:?}");
            assert!(matches!(reply.json()["error"]["code"].as_i64(), Some(-32700 | -32600)));
        }
    }
    session.assert_works().await;
    assert_eq!(record.lines_of(session.pid()).len(), 3);
    assert_eq!(record.starts(), starts);
}

#[tokio::test]
async fn a_body_over_the_limit_is_refused_and_the_session_lives_on() {
    const LIMIT: usize = 64 * 1024;
    let site = Route::Local.serve_with("[node]\nmax_message_size = '64KiB'", &[], "").await;
    let session = site.session().await;
    let of_size = |size: usize| {
        let call = |pad: &str| rpc::call(1, "whoami", json!({"pad": pad})).to_string();
        call(&"x".repeat(size - call("").len()))
    };
    session.post(of_size(LIMIT)).reply().await.assert_status(200);
    for size in [LIMIT + 1, 20 * LIMIT] {
        for chunked in [false, true] {
            let post = session.post(of_size(size));
            let post = if chunked { post.header("transfer-encoding", "chunked") } else { post };
            assert_contains!(post.reply().await.assert_status(413).error(), "max_message_size");
        }
    }
    session.assert_works().await;
}

#[tokio::test]
async fn a_session_id_works_only_for_its_caller_and_target_until_it_ends() {
    let node = TestNode::start(&(service("fx", &[], "") + &service("other", &[], ""))).await;
    let (session, ended) = (node.session("fx").await, node.session("fx").await);
    ended.close().await;
    let (mut unknown, mut foreign, mut astray) =
        (session.clone(), session.clone(), session.clone());
    unknown.id = "0".repeat(session.id.len());
    foreign.http = node.client("stranger").await;
    astray.path = "/mcp/other".into();

    for wrong in [ended, unknown, foreign, astray] {
        let reply = wrong.post(rpc::call(5, "whoami", json!({}))).reply().await;
        assert_contains!(reply.assert_status(404).error(), "session");
        assert_eq!(reply.json()["id"], 5);
        wrong.get().reply().await.assert_status(404);
        wrong.delete().reply().await.assert_status(404);
    }
    let nameless = session.post(rpc::call(5, "whoami", json!({}))).without("mcp-session-id");
    nameless.reply().await.assert_status(400);
    session.assert_works().await;
}

#[tokio::test]
async fn unknown_targets_and_methods_are_refused_by_name() {
    let node = TestNode::start(&service("fx", &[], "")).await;
    for (target, named) in [("nothing", "nothing"), ("nobody/fx", "nobody")] {
        assert_contains!(node.open(target).await.unwrap_err().assert_status(404).error(), named);
    }
    for target in ["a/b/c", "%00", "fx%2F..", "..", "/fx"] {
        node.open(target).await.unwrap_err().assert_status(404);
    }
    let reply = node.http.request(Method::PUT, "/mcp/fx").reply().await;
    assert_contains!(reply.assert_status(405).header("allow").unwrap(), "POST");
}

#[tokio::test]
async fn clients_with_loose_headers_and_paths_are_served() {
    let node = TestNode::start(&service("fx", &[], "")).await;
    let mut session = node.session("fx/").await;
    let echo = rpc::call(1, "echo", json!({"text": "served"}));
    for path in ["/mcp/fx", "/mcp/fx/", "/mcp/fx?x=1"] {
        session.path = path.into();
        let post = || session.post(&echo);
        for (post, kind) in [
            (post().header("accept", "application/json"), "application/json"),
            (post().header("accept", "text/event-stream"), "text/event-stream"),
            (post().header("accept", "*/*"), ""),
            (post().without("accept"), ""),
            (post().header("content-type", "Application/JSON; charset=utf-8"), ""),
            (post().without("mcp-protocol-version"), ""),
        ] {
            let reply = post.reply().await;
            assert_eq!(rpc::text(&reply.assert_status(200).json()), "served");
            assert!(reply.header("content-type").unwrap().starts_with(kind), "{reply:?}");
        }
    }
}

#[tokio::test]
async fn a_client_that_takes_only_json_gets_its_reply_past_notifications() {
    let node = TestNode::start(&service("fx", &[], "")).await;
    let session = node.session("fx").await;
    let call = session.post(rpc::call(1, "log", json!({"text": "kept"})));
    let reply = call.header("accept", "application/json").reply().await;
    assert_eq!(rpc::text(&rpc::parse(&reply.body)), "done");
    assert_eq!(session.listen().await.message().await["params"]["data"], "kept");
}

#[tokio::test]
async fn a_batch_gets_a_reply_to_each_request() {
    let node = TestNode::start(&service("fx", &["--revision", "2025-03-26"], "")).await;
    let session = node.session("fx").await;
    let echo = |id: u32| rpc::call(id, "echo", json!({"text": id.to_string()}));
    let batch = json!([echo(1), rpc::notification("x/note", json!({})), echo(2)]);
    let reply = session.post(batch).header("mcp-protocol-version", "2025-03-26").reply().await;
    let unpack = |message: Value| message.as_array().cloned().unwrap_or(vec![message]);
    let replies: Vec<_> = reply.messages().into_iter().flat_map(unpack).collect();
    assert_eq!(replies.iter().map(rpc::text).collect::<Vec<_>>(), ["1", "2"]);
}

#[tokio::test]
async fn an_id_that_is_still_in_flight_is_refused_without_harm_to_the_first() {
    let scratch = Scratch::new();
    let gate = scratch.gate("finish");
    let node = TestNode::start(&service("fx", &[], "")).await;
    let session = node.session("fx").await;
    let first =
        tokio::spawn(session.post(rpc::call(1, "wait", json!({"gate": gate.path}))).reply());
    gate.reached().await;

    let second = session.post(rpc::call(1, "echo", json!({"text": "second"}))).reply().await;
    assert_contains!(second.error(), "in flight");
    gate.open();
    assert_eq!(rpc::text(&first.await.unwrap().json()), "done");
}

#[tokio::test]
async fn a_batch_that_a_crash_cuts_short_gets_one_error_for_each_request() {
    let node = TestNode::start(&service("fx", &[], "")).await;
    let (crash, pad) = (rpc::call(0, "exit", json!({"status": 1})), "x".repeat(10_000));
    let rest = (1..300).map(|id| rpc::call(id, "whoami", json!({"pad": pad})));
    let batch = Value::from_iter([crash].into_iter().chain(rest));
    let post = node.session("fx").await.post(batch).header("accept", "text/event-stream");
    let errors = post.reply().await.messages();
    errors.iter().for_each(|error| assert_contains!(rpc::error(error), "status 1"));
    let mut ids: Vec<_> = errors.iter().filter_map(|error| error["id"].as_u64()).collect();
    ids.sort_unstable();
    assert_eq!(ids, Vec::from_iter(0..300));
}
