//! A secret goes where it was meant to go, and nowhere else.

use std::sync::Arc;

use parking_lot::Mutex;
use slotmesh_tests::{
    Route, Scratch, TestNode, assert_contains, eventually, json, procfs, rpc, service,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

const OF_THE_NODE: &str = "secret-of-the-node";
const OF_A_COMMAND: &str = "secret-of-a-command";
const IN_A_HEADER: &str = "secret-in-a-header";
const IN_A_URL: &str = "secret-in-a-url";

/// An upstream that keeps what it is sent, and fails every request. Returns its address.
async fn failing_upstream(received: Arc<Mutex<String>>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut request = Vec::new();
            while stream.read_buf(&mut request).await.is_ok_and(|read| read > 0)
                && !request.ends_with(b"}")
            {}
            received.lock().push_str(&String::from_utf8_lossy(&request));
            let _ = stream.write_all(b"HTTP/1.1 500 Broken\r\nConnection: close\r\n\r\n").await;
        }
    });
    address
}

#[tokio::test]
async fn secrets_reach_only_those_they_were_given_to() {
    let (scratch, received) = (Scratch::new(), Arc::<Mutex<String>>::default());
    let (record, upstream) = (scratch.record(), failing_upstream(received.clone()).await);
    let config = format!(
        "[log]\nlevel = 'debug'\n{}{}\
         [services.remote]\nurl = 'http://{upstream}/mcp?key={IN_A_URL}'\n\
         headers = {{ X-Key = '{IN_A_HEADER}' }}",
        service("fx", &["--record", &record.path], ""),
        service("trusted", &[], "env = { API_KEY = '${FOR_THE_COMMAND}' }"),
    );
    let owner = TestNode::builder().config(config);
    let owner = owner.env("CLOUD_KEY", OF_THE_NODE).env("FOR_THE_COMMAND", OF_A_COMMAND);
    let guest = TestNode::builder().config("[log]\nlevel = 'debug'");
    let site = Route::Partner.start(owner, guest).await;
    let (owner, guest) = (&site.owner, site.front());
    owner.cli(&["grant", "guest", "--add", "trusted", "--add", "remote"]).await;
    guest.health_becomes("owner/remote", "unhealthy").await;

    let secrets = [OF_THE_NODE, OF_A_COMMAND, IN_A_HEADER, IN_A_URL, &owner.token, &guest.token];
    let assert_holds_only = |place: &str, text: &str, given: &[&str]| {
        for secret in secrets {
            assert_eq!(
                text.contains(secret),
                given.contains(&secret),
                "{secret} in {place}: {text}"
            );
        }
    };

    let environment = owner.session("trusted").await.call("env", json!({})).await;
    assert_holds_only("the trusted child", &environment, &[OF_A_COMMAND]);
    for session in [owner.session("fx").await, site.session().await] {
        let environment = session.call("env", json!({})).await;
        assert_contains!(environment, r#""PATH""#);
        assert_holds_only("another child", &environment, &[]);
    }
    assert_holds_only("a child's input", &record.lines().concat(), &[]);
    for process in owner.descendants() {
        assert_holds_only("a command line", &procfs::command_line(process.pid).concat(), &[]);
    }

    for (node, target) in [(owner, "remote"), (guest, "owner/remote")] {
        eventually("a caller's request to go upstream", async || {
            received.lock().clear();
            assert_holds_only("a refusal", &node.open(target).await.unwrap_err().body, &[]);
            received.lock().contains(r#""name":"suite""#)
        })
        .await;
        assert_holds_only("the upstream", &received.lock(), &[IN_A_HEADER, IN_A_URL]);
    }
    let crash = guest.session("owner/trusted").await.try_call("exit", json!({"status": 1})).await;
    assert_holds_only("a partner's error", rpc::error(&crash), &[]);

    for node in [owner, guest] {
        for command in ["list", "ps", "status", "partners", "tokens", "audit", "doctor"] {
            for args in [&[command][..], &[command, "--json"]] {
                let output = node.try_cli(args).await;
                assert_holds_only(command, &(output.stdout + &output.stderr), &[]);
            }
        }
        for path in ["/metrics", "/"] {
            let page = node.http.get(path).reply().await;
            assert_holds_only(path, &page.assert_status(200).body, &[]);
        }
        assert_holds_only("the log", &node.log(), &[]);
    }
}
