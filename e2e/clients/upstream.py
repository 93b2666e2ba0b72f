"""A server on the Python SDK, on a free loopback port. It prints its URL.

The argument is its transport: "sse", "sessions" (Streamable HTTP) or "stateless" (the same, with
JSON replies and no session id).
"""

import socket
import sys

import uvicorn
from mcp.server import MCPServer

server = MCPServer("upstream", log_level="WARNING")


@server.tool()
def shout(words: str) -> str:
    """Repeats the words in capitals."""
    return words.upper()


def main(transport: str) -> None:
    if transport == "sse":
        app, path = server.sse_app(), "/sse"
    else:
        plain = transport == "stateless"
        app, path = server.streamable_http_app(stateless_http=plain, json_response=plain), "/mcp"
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}{path}", flush=True)
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main(sys.argv[1])
