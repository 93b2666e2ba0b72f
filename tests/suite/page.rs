//! Who may read the status page and the metrics. `e2e/page` looks at the page in a browser.

use slotmesh_tests::{Request, TestNode, assert_contains, rpc, service};

const PRIVATE: [&str; 3] = ["/", "/status/data", "/metrics"];

fn with_pass(request: Request, pass: &str) -> Request {
    request.without("authorization").header("slotmesh-pass", pass)
}

#[tokio::test]
async fn only_an_unlimited_token_reads_the_page_and_the_metrics() {
    let node = TestNode::start(&service("payroll", &[], "")).await;
    let limited = node.http.with_token(&node.cli(&["token", "narrow", "--target", "pay*"]).await);
    for path in PRIVATE {
        let bare = node.http.get(path).without("authorization").reply().await;
        assert!(!bare.assert_status(401).body.contains("payroll"));
        limited.get(path).reply().await.assert_status(403);
        let reply = node.http.get(path).reply().await;
        let policy = reply.assert_status(200).header("content-security-policy").unwrap();
        assert_contains!(policy, "default-src 'none'");
        node.http.post(path, "").reply().await.assert_status(405);
    }
}

#[tokio::test]
async fn a_link_works_once_and_its_pass_reads_the_page_and_nothing_else() {
    let node = TestNode::start(&service("fx", &[], r#"env = { KEY = "hunter2" }"#)).await;
    let status = node.json(&["status"]).await;
    let (address, code) = status["page_url"].as_str().unwrap().split_once('#').unwrap();
    assert_eq!(address, format!("{}/status", node.url));
    with_pass(node.http.get("/status/data"), code).reply().await.assert_status(401);

    let login = |code| with_pass(node.http.post("/status/login", ""), code).reply();
    let pass = login(code).await.assert_status(200).body.clone();
    assert_contains!(login(code).await.assert_status(401).error(), "slotmesh status");
    login(&pass).await.assert_status(401);

    let data = with_pass(node.http.get("/status/data"), &pass).reply().await;
    assert_eq!(rpc::parse(&data.assert_status(200).body)["services"][0]["name"], "fx");
    assert!(!data.body.contains("hunter2"));
    with_pass(node.http.get("/metrics"), &pass).reply().await.assert_status(401);
    let open = |http: &slotmesh_tests::Http| http.post("/mcp/fx", rpc::initialize(1));
    with_pass(open(&node.http), &pass).reply().await.assert_status(401);
    open(&node.http.with_token(&pass)).reply().await.assert_status(401);
}
