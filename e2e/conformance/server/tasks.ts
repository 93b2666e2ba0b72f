// Tools that run as tasks. A task lives in this process's memory, so every poll must come here.
import { setTimeout as sleep } from "node:timers/promises";
import {
  acceptedContent,
  type CallToolResult,
  INTERNAL_ERROR,
  inputRequired,
  type McpServer,
  type ServerContext,
} from "@modelcontextprotocol/server";
import {
  declaresTasksExtension,
  InMemoryTaskStore,
  type TaskHandle,
  TasksExtension,
} from "@modelcontextprotocol/server/ext/tasks";
import { z } from "zod";
import { confirm, user_name } from "./round-trips.ts";
import { text } from "./tools.ts";

const store = new InMemoryTaskStore();
export const tasks = new TasksExtension(store, { defaultPollIntervalMs: 100 });

async function start(
  context: ServerContext,
  work: (task: TaskHandle) => Promise<CallToolResult>,
): Promise<CallToolResult> {
  const created = await tasks.create(context);
  const task = store.handle(created.taskId);
  work(task).then(
    (result) => task.complete(result),
    (error: unknown) => task.fail({ code: INTERNAL_ERROR, message: String(error) }),
  );
  return created;
}

export function addTasks(server: McpServer): void {
  server.registerTool(
    "greet",
    { description: "Answers at once", inputSchema: z.object({ name: z.string() }) },
    ({ name }) => text(`Hello, ${name}!`),
  );

  server.registerTool(
    "slow_compute",
    { description: "Waits", inputSchema: z.object({ seconds: z.number() }) },
    ({ seconds }, context) => {
      const wait = ({ signal }: { signal: AbortSignal }): Promise<CallToolResult> =>
        sleep(seconds * 1000, text(`waited ${seconds} s`), { signal });
      return declaresTasksExtension(context) ? start(context, wait) : wait(context.mcpReq);
    },
  );

  server.registerTool("failing_job", { description: "Ends in a tool error" }, (context) =>
    start(context, async () => ({ ...text("the job failed"), isError: true })),
  );

  server.registerTool("protocol_error_job", { description: "Ends in a crash" }, (context) =>
    start(context, () => Promise.reject(new Error("the job crashed"))),
  );

  const questions = { confirm_delete: { confirm }, multi_input: { user_name, confirm } };
  for (const [name, requests] of Object.entries(questions)) {
    server.registerTool(name, { description: "Waits for input" }, (context) =>
      start(context, async (task) => text(JSON.stringify(await task.requireInput(requests)))),
    );
  }

  server.registerTool("test_tool_with_task", { description: "Asks, then works" }, (context) => {
    const answer = acceptedContent(context.mcpReq.inputResponses, "user_name");
    return answer
      ? start(context, async () => text(`Hello, ${answer.name}!`))
      : inputRequired({ inputRequests: { user_name } });
  });
}
