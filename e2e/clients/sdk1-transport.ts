// The transports of @modelcontextprotocol/sdk 1.x.
import { SSEClientTransport } from "@modelcontextprotocol/sdk/client/sse.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import type { Transport } from "@modelcontextprotocol/sdk/shared/transport.js";
import { bearer, type Route } from "./plan.ts";

export function transportFor(route: Route): Transport {
  switch (route.transport) {
    case "http":
      return new StreamableHTTPClientTransport(new URL(route.url), bearer(route.token));
    case "sse":
      return new SSEClientTransport(new URL(route.url), bearer(route.token));
    case "connect":
      return new StdioClientTransport({ command: route.command[0], args: route.command.slice(1) });
  }
}
