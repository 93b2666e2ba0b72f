// Resources and prompts.
import {
  completable,
  type ContentBlock,
  type GetPromptResult,
  type McpServer,
  ResourceTemplate,
} from "@modelcontextprotocol/server";
import { z } from "zod";
import { PNG } from "./media.ts";

export function addResources(server: McpServer): void {
  const fixed = {
    "static-text": {
      mimeType: "text/plain",
      text: "This is the content of the static text resource.",
    },
    "static-binary": { mimeType: "image/png", blob: PNG },
    "watched-resource": { mimeType: "text/plain", text: "This never changes." },
  };
  for (const [name, body] of Object.entries(fixed)) {
    const about = { description: "Fixed content", mimeType: body.mimeType };
    server.registerResource(name, `test://${name}`, about, ({ href }) => ({
      contents: [{ uri: href, ...body }],
    }));
  }

  const mimeType = "application/json";
  server.registerResource(
    "template",
    new ResourceTemplate("test://template/{id}/data", { list: undefined }),
    { description: "Repeats the id in its URI", mimeType },
    ({ href }, { id }) => ({ contents: [{ uri: href, mimeType, text: JSON.stringify({ id }) }] }),
  );

  // No resource ever changes, so a subscription needs no record.
  server.server.setRequestHandler("resources/subscribe", () => ({}));
  server.server.setRequestHandler("resources/unsubscribe", () => ({}));
}

/** A prompt of one user message for each part. */
export function prompt(...parts: (string | ContentBlock)[]): GetPromptResult {
  return {
    messages: parts.map((part) => ({
      role: "user",
      content: typeof part === "string" ? { type: "text", text: part } : part,
    })),
  };
}

export function addPrompts(server: McpServer): void {
  server.registerPrompt("test_simple_prompt", { description: "Fixed text" }, () =>
    prompt("This is a simple prompt for testing."),
  );

  const word = completable(z.string(), (start) =>
    ["parcel", "parrot", "pear"].filter((candidate) => candidate.startsWith(start)),
  );
  server.registerPrompt(
    "test_prompt_with_arguments",
    { description: "Repeats two words", argsSchema: z.object({ arg1: word, arg2: z.string() }) },
    ({ arg1, arg2 }) => prompt(`arg1='${arg1}', arg2='${arg2}'`),
  );

  server.registerPrompt(
    "test_prompt_with_embedded_resource",
    { description: "Embeds a resource", argsSchema: z.object({ resourceUri: z.string() }) },
    ({ resourceUri: uri }) =>
      prompt(
        { type: "resource", resource: { uri, mimeType: "text/plain", text: "Some text." } },
        "Summarise this.",
      ),
  );

  server.registerPrompt("test_prompt_with_image", { description: "Shows a picture" }, () =>
    prompt({ type: "image", mimeType: "image/png", data: PNG }, "Describe this."),
  );
}
