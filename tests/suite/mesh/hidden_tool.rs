//! A denied tool, disguised in each way that might get past a check and still reach a parser.

use slotmesh_proto::v1::MeshFrame;
use slotmesh_tests::peer::Peer;

use super::*;

/// Each would call `vault` on some server. The grant covers only `echo*`.
const DISGUISES: &[&str] = &[
    r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"vault"}}"#,
    r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"echo","name":"vault"}}"#,
    r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"vault","name":"echo"}}"#,
    r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"echo"},"params":{"name":"vault"}}"#,
    r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"vault"},"params":{"name":"echo"}}"#,
    r#"{"jsonrpc":"2.0","id":1,"method":"ping","method":"tools/call","params":{"name":"vault"}}"#,
    r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","method":"ping","params":{"name":"vault"}}"#,
    r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"echo","Name":"vault"}}"#,
    r#"{"jsonrpc":"2.0","id":1,"method":"ping","METHOD":"tools/call","params":{"name":"vault"}}"#,
    r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"echo"},"paramſ":{"name":"vault"}}"#,
    r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"echo","n\u0061me":"vault"}}"#,
    r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name\u0000":"vault","name":"echo"}}"#,
    r#"{"jsonrpc":"2.0","id":1,"m\u0065thod":"tools\/call","params":{"n\u0061me":"vault"}}"#,
    r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":["vault"]}}"#,
    r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":["vault"]}"#,
    r#"[{"jsonrpc":"2.0","id":1,"method":"ping"},{"jsonrpc":"2.0","id":2,"method":"tools/call","params":{"name":"vault"}}]"#,
    r#"{"jsonrpc":"2.0","method":"tools/call","params":{"name":"vault"}}"#,
    r#"{"jsonrpc":"2.0","id":null,"method":"tools/call","params":{"name":"vault"}}"#,
    r#"{"jsonrpc":"2.0","id":1,"result":{},"method":"tools/call","params":{"name":"vault"}}"#,
    r#"{"jsonrpc":"2.0","id":1,"result":{},"Method":"tools/call","params":{"name":"vault"}}"#,
    "{\"jsonrpc\":\"2.0\",\"id\":1,\"method\":\"ping\"}\n{\"jsonrpc\":\"2.0\",\"id\":2,\"method\":\"tools/call\",\"params\":{\"name\":\"vault\"}}",
];

/// Valid JSON whose second line, read alone, is a call.
fn on_a_line_of_its_own(line_break: &str) -> String {
    let inner = rpc::call(2, "vault", json!({}));
    format!(
        r#"{{"jsonrpc":"2.0","id":1,"method":"ping","params":{{"x":{line_break}{inner}{line_break}}}}}"#
    )
}

#[tokio::test]
async fn it_is_refused_when_a_client_sends_it_through_its_node() {
    let scratch = Scratch::new();
    let record = scratch.record();
    let fixture = ["--record", &record.path, "--tool", "vault"];
    let (_owner, guest) = paired(&fixture, "", &["--service", "fx:echo*"]).await;
    let session = guest.session("owner/fx").await;
    for disguise in DISGUISES {
        let reply = session.post(disguise).reply().await;
        assert!(reply.status == 202 || reply.body.contains("\"error\""), "{disguise}: {reply:?}");
        session.assert_works().await;
        assert!(!record.lines().concat().contains("vault"), "{disguise}");
    }
}

#[tokio::test]
async fn it_is_refused_when_a_partner_sends_it_as_a_raw_frame() {
    let (scratch, peer) = (Scratch::new(), Peer::random());
    let record = scratch.record();
    let fx = service("fx", &["--record", &record.path, "--tool", "vault"], "");
    let owner = TestNode::start(&(fx + &peer.as_partner("raw", "grants = ['fx:echo*']"))).await;
    let connection = peer.connect(&owner).await;

    // Either the session ends, or a later call is answered: by then the server has had its chance.
    let try_to_smuggle = async |message: &str| {
        let mut stream = connection.session("fx").await;
        stream.tell(message).await;
        stream.tell(rpc::call("after", "echo", json!({"text": "the last word"}))).await;
        let is_last = |frame: &MeshFrame| {
            frame.end.is_some() || String::from_utf8_lossy(&frame.message).contains("the last word")
        };
        while !is_last(&stream.next().await.expect("a reply or an end")) {}
    };
    for disguise in DISGUISES {
        try_to_smuggle(disguise).await;
        assert!(!record.lines().concat().contains("vault"), "{disguise}");
    }
    for line_break in ["\n", "\r", "\r\n"] {
        try_to_smuggle(&on_a_line_of_its_own(line_break)).await;
    }
    let mentions: Vec<_> =
        record.lines().into_iter().filter(|line| line.contains("vault")).collect();
    assert_eq!(mentions.len(), 3);
    for line in mentions {
        assert!(rpc::parse(&line)["method"] == "ping" && !line.contains('\r'), "{line}");
    }
}

#[tokio::test]
async fn a_whole_grant_does_not_let_a_call_past_the_audit_log() {
    let scratch = Scratch::new();
    let record = scratch.record();
    let fixture = ["--record", &record.path, "--tool", "vault"];
    let (_owner, guest) = paired(&fixture, "", &["--service", "fx"]).await;
    let session = guest.session("owner/fx").await;
    for unauditable in [
        r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"echo","Name":"vault"}}"#,
        r#"{"jsonrpc":"2.0","method":"tools/call","params":{"name":"vault"}}"#,
    ] {
        session.post(unauditable).reply().await;
        session.assert_works().await;
        assert!(!record.lines().concat().contains("vault"), "{unauditable}");
    }
}
