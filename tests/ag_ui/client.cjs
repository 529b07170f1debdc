// Drives the handler with @ag-ui/client, which checks each event's form and order.
const assert = require("node:assert/strict");
const { HttpAgent } = require("@ag-ui/client");

console.warn = (...words) => assert.fail(words.join(" "));

/** @returns {HttpAgent} */
const open = () => new HttpAgent({ url: process.argv[2], threadId: "thread" });

/** @param {HttpAgent} agent @returns {string[]} */
const transcript = (agent) =>
  agent.messages.map((message) => `${message.role}: ${message.content || message.toolCalls[0].function.name}`);

/** @param {HttpAgent} agent @param {string} content @param {object} [parameters] */
async function say(agent, content, parameters) {
  agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
  await agent.runAgent(parameters);
}

async function main() {
  const agent = open();
  await say(agent, "Where is A-1?");
  assert.deepEqual(transcript(agent), ["user: Where is A-1?", "assistant: lookup", "tool: done", "assistant: It has shipped."]);

  await say(agent, "Refund it.");
  const [interrupt] = agent.pendingInterrupts;
  assert.equal(interrupt.metadata.args.amount, 5);
  assert.equal(interrupt.toolCallId, agent.messages.at(-1).toolCalls[0].id);

  await say(agent, "Any news?", { resume: [{ interruptId: interrupt.id, status: "cancelled" }] });
  assert.equal(transcript(agent).at(-1), "assistant: One more answer.");

  const reloaded = open();
  await reloaded.runAgent();
  assert.deepEqual(transcript(reloaded), transcript(agent));
  assert.equal(reloaded.pendingInterrupts[0].id, interrupt.id);

  await reloaded.runAgent({ resume: [{ interruptId: interrupt.id, status: "resolved", payload: { approved: true } }] });
  assert.ok(reloaded.messages.some((message) => message.toolCallId === interrupt.toolCallId && message.content === "done"));
  assert.equal(transcript(reloaded).at(-1), "assistant: The last answer.");
  assert.deepEqual(reloaded.pendingInterrupts, []);
}

main();
