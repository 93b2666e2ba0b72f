// One SDK 1.x client after another connects, makes a call and closes, which sends no DELETE.
// The arguments are a JSON route to server-everything and the number of visits.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import type { TextContent } from "@modelcontextprotocol/sdk/types.js";
import { IDENTITY } from "./plan.ts";
import { transportFor } from "./sdk1-transport.ts";

for (let n = 0; n < Number(process.argv[3]); n++) {
  const client = new Client(IDENTITY);
  await client.connect(transportFor(JSON.parse(process.argv[2])));
  const { content } = await client.callTool({ name: "echo", arguments: { message: `visit ${n}` } });
  console.log((content as TextContent[])[0].text);
  await client.close();
}
