//! What a page at an allowed origin needs in order to be an MCP client.

use http::Method;
use slotmesh_tests::{TestNode, assert_contains, json, rpc, service};

const PAGE: &str = "https://app.example.com";

async fn node() -> TestNode {
    let fx = service("fx", &["--era", "both"], "");
    TestNode::start(&format!("[http]\nallowed_origins = ['https://*.example.com']\n{fx}")).await
}

#[tokio::test]
async fn a_preflight_needs_an_allowed_origin_and_no_token() {
    let node = node().await;
    let asked = "authorization, content-type, mcp-session-id, mcp-method, mcp-param-region";
    for path in ["/mcp", "/mcp/fx", "/sse/fx", "/bridge/fx"] {
        let preflight = |origin| {
            let request = node.http.request(Method::OPTIONS, path).without("authorization");
            let request = request.header("access-control-request-method", "DELETE");
            request.header("access-control-request-headers", asked).header("origin", origin).reply()
        };
        let allowed = preflight(PAGE).await;
        assert_eq!(allowed.assert_status(204).header("access-control-allow-origin"), Some(PAGE));
        assert_eq!(allowed.header("access-control-allow-headers"), Some(asked));
        assert_contains!(allowed.header("access-control-allow-methods").unwrap(), "DELETE");
        for foreign in ["https://example.com.test", "http://app.example.com", "null"] {
            let refused = preflight(foreign).await;
            assert_eq!(refused.assert_status(403).header("access-control-allow-origin"), None);
        }
    }
}

#[tokio::test]
async fn a_page_can_read_replies_refusals_and_the_mcp_headers() {
    let node = node().await;
    let initialize = || node.http.post("/mcp/fx", rpc::initialize(0));
    for (request, status) in [
        (initialize(), 200),
        (initialize().without("authorization"), 401),
        (node.http.listen("/sse/fx"), 200),
        (node.http.sessionless("fx").post(rpc::call(1, "whoami", json!({}))), 200),
    ] {
        let response = request.header("origin", PAGE).send().await;
        assert_eq!((response.status, response.header("vary")), (status, Some("Origin")));
        assert_eq!(response.header("access-control-allow-origin"), Some(PAGE));
        let exposed = response.header("access-control-expose-headers").unwrap().to_lowercase();
        assert_contains!(exposed, "mcp-session-id");
        assert_contains!(exposed, "mcp-protocol-version");
    }
    assert_eq!(initialize().reply().await.header("access-control-allow-origin"), None);
}
