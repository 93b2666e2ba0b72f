//! Spans reach a collector and continue the caller's trace, and no message is edited for it.

use std::sync::Arc;

use parking_lot::Mutex;
use slotmesh_tests::{TestNode, Value, assert_contains, eventually, json, pair, rpc, service};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use crate::metrics::Metrics;

const TRACE: &str = "0123456789abcdef0123456789abcdef";
const CALLER: &str = "00000000000000aa";

/// An OTLP/HTTP collector that keeps the head and the body of each export.
#[derive(Clone)]
struct Collector {
    config: String,
    exports: Arc<Mutex<Vec<(String, Value)>>>,
}

impl Collector {
    /// With no `status`, it never answers.
    async fn start(status: Option<u16>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = format!(
            "[traces]\nendpoint = \"http://{}\"\nheaders = {{ x-key = \"hunter2\" }}\n{}",
            listener.local_addr().unwrap(),
            service("fx", &[], "")
        );
        let collector = Self { config, exports: Arc::default() };
        let serving = collector.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serving.clone().serve(BufReader::new(stream), status));
            }
        });
        collector
    }

    async fn serve(self, mut stream: BufReader<TcpStream>, status: Option<u16>) -> Option<()> {
        loop {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                stream.read_line(&mut head).await.ok().filter(|&read| read > 0)?;
            }
            let length = head.lines().find_map(|line| line.strip_prefix("content-length: "))?;
            let mut body = vec![0; length.parse().unwrap()];
            stream.read_exact(&mut body).await.ok()?;
            self.exports.lock().push((head, serde_json::from_slice(&body).unwrap()));
            if let Some(status) = status {
                let reply = format!("HTTP/1.1 {status} -\r\ncontent-length: 2\r\n\r\n{{}}");
                stream.write_all(reply.as_bytes()).await.ok()?;
            }
        }
    }

    fn spans(&self, name: &str) -> Vec<Value> {
        let exports = self.exports.lock();
        let spans = exports.iter().flat_map(|(_, body)| {
            body["resourceSpans"][0]["scopeSpans"][0]["spans"].as_array().unwrap()
        });
        spans.filter(|span| span["name"] == name).cloned().collect()
    }

    async fn span(&self, name: &str) -> Value {
        eventually(name, async || self.spans(name).pop()).await
    }
}

fn time(span: &Value, field: &str) -> u64 {
    span[field].as_str().unwrap().parse().unwrap()
}

#[tokio::test]
async fn a_trace_continues_across_the_mesh_and_the_message_is_untouched() {
    let (owners, guests) = (Collector::start(Some(200)).await, Collector::start(Some(200)).await);
    let owner = TestNode::start(&owners.config).await;
    let guest = TestNode::start(&guests.config).await;
    pair(&owner, &guest, &["--service", "fx"]).await;
    let session = guest.session("owner/fx").await;

    let call = rpc::call(7, "line", json!({ "note": "confidential" })).to_string();
    let post = session.post(&call).header("traceparent", &format!("00-{TRACE}-{CALLER}-01"));
    assert_eq!(rpc::text(&post.reply().await.json()), call);

    let (near, far) = (guests.span("tools/call line").await, owners.span("tools/call line").await);
    assert_eq!([&near["traceId"], &far["traceId"], &near["parentSpanId"]], [TRACE, TRACE, CALLER]);
    assert_eq!(far["parentSpanId"], near["spanId"]);
    assert_ne!(far["spanId"], near["spanId"]);
    assert!(time(&far, "startTimeUnixNano") < time(&far, "endTimeUnixNano"));
    assert_contains!(far["attributes"], "partner:guest");
    for (head, body) in owners.exports.lock().iter() {
        assert!(head.starts_with("POST /v1/traces ") && head.contains("x-key: hunter2"), "{head}");
        assert!(!body.to_string().contains("confidential"));
    }
}

#[tokio::test]
async fn a_parent_in_meta_is_continued_and_its_sampling_respected() {
    let collector = Collector::start(Some(200)).await;
    let mut node = TestNode::start(&collector.config).await;
    let session = node.session("fx").await;
    for (tool, parent) in [
        ("whoami", format!("00-{TRACE}-{CALLER}-01")),
        ("env", format!("00-{TRACE}-{CALLER}-00")),
        ("fail", "nonsense".into()),
    ] {
        let params = json!({ "name": tool, "arguments": {}, "_meta": { "traceparent": parent } });
        session.request("tools/call", params).await;
    }
    // Stopping sends what is still queued.
    node.stop().await;

    let continued = &collector.spans("tools/call whoami")[0];
    assert_eq!([&continued["traceId"], &continued["parentSpanId"]], [TRACE, CALLER]);
    assert_eq!(collector.spans("tools/call env"), [] as [Value; 0]);
    let fresh = &collector.spans("tools/call fail")[0];
    assert_eq!(fresh["traceId"].as_str().unwrap().len(), 32);
    assert!(fresh["traceId"] != TRACE && fresh["parentSpanId"] == "");
    assert_eq!([&continued["status"]["code"], &fresh["status"]["code"]], [0, 2]);
}

#[tokio::test]
async fn a_collector_that_hangs_or_fails_holds_up_nothing() {
    let hanging = Collector::start(None).await;
    let mut node = TestNode::start(&hanging.config).await;
    let session = node.session("fx").await;
    hanging.span("initialize").await;
    session.assert_works().await;
    node.stop().await;

    let node = TestNode::start(&Collector::start(Some(503)).await.config).await;
    node.session("fx").await.assert_works().await;
    let dropped = r#"records_dropped_total{output="traces"}"#;
    eventually("the loss", async || Metrics::of(&node).await.get(dropped) == 2.0).await;
    node.logged("the collector answered 503").await;
    assert!(!node.log().contains("hunter2"));
}
