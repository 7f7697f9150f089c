// usage: node with_javascript.mjs CHECK URL

import assert from "node:assert/strict";
import { Ollama } from "ollama";

const [check, host] = process.argv.slice(2);
const ollama = new Ollama({ host });
const hello = [{ role: "user", content: "Hello" }];

async function all(stream) {
  const parts = [];
  for await (const part of await stream) parts.push(part);
  return parts;
}

const checks = {
  async tools() {
    const parameters = { type: "object", properties: { path: { type: "string" } } };
    const tools = [{ type: "function", function: { name: "read", parameters } }];
    const request = { model: "parrot", messages: hello, tools, think: true };
    const whole = await ollama.chat(request);
    for (const parts of [[whole], await all(ollama.chat({ ...request, stream: true }))]) {
      const joined = (field) => parts.map(({ message }) => message[field] ?? "").join("").trim();
      assert.deepEqual([joined("thinking"), joined("content")], ["Hm.", "Sure."]);
      const calls = parts.flatMap(({ message }) => message.tool_calls ?? []);
      assert.deepEqual(calls.map((call) => call.function.arguments.path), ["a.py", "b.py"]);
    }
    const results = [1, 2].map((n) => ({ role: "tool", tool_name: "read", content: `print(${n})` }));
    await ollama.chat({ ...request, messages: [...hello, whole.message, ...results] });
  },

  async model() {
    const [{ model }] = (await ollama.list()).models;
    assert.equal((await ollama.ps()).models[0].context_length, 2048);
    assert.equal((await ollama.show({ model })).details.family, "llama");
    assert.match((await ollama.version()).version, /^\d+\.\d+\.\d+$/);

    const options = { temperature: 0, num_predict: 40 };
    const request = { model, prompt: "What is the capital of France?", options };
    const { response } = await ollama.generate(request);
    assert.match(response, /Paris/);
    const parts = await all(ollama.generate({ ...request, stream: true }));
    assert.equal(parts.map((part) => part.response).join(""), response);
    const format = { type: "object", properties: { city: { enum: ["Paris"] } }, required: ["city"] };
    assert.equal(JSON.parse((await ollama.generate({ ...request, format })).response).city, "Paris");
    const { embeddings } = await ollama.embed({ model, input: ["one", "two"] });
    assert.deepEqual(embeddings.map((vector) => vector.length), [576, 576]);

    const refused = { status_code: 400, message: /options\.mirostat/ };
    await assert.rejects(ollama.generate({ ...request, options: { mirostat: 2 } }), refused);
    await assert.rejects(ollama.chat({ model: "absent", messages: hello }), { status_code: 404 });
    await assert.rejects(all(ollama.pull({ model: "/absent.gguf", stream: true })), /absent\.gguf/);
  },
};

await checks[check]();
