// The chat box. Text that came from accepted drafts is marked.

import { byId, call, counted, html, write } from "./page.js";

const EXAMPLE = `Fix the typo in this function. Reply with only the code.

def checkout(basket, discount):
    total = 0
    for item in basket:
        total += item.cost * item.count
    if total > FREE_DELIVERY:
        retrun total * (1 - discount)
    return total + DELIVERY`;

const transcript = byId("transcript");
const hint = byId("hint");
let model;
let messages = [];
let running;

export function chatWith(id) {
  model = id;
  byId("send").disabled = !model && !running;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (unread + chunk.value).split("\n");
    unread = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
  }
}

// Follows the answer down, unless the user has scrolled up to read.
function add(parent, ...children) {
  const following = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 48;
  parent.append(...children.filter(Boolean));
  if (following) transcript.scrollTop = transcript.scrollHeight;
}

function summary({ reason, timings }) {
  const facts = [
    counted(timings.predicted_n, "token"),
    `${timings.predicted_per_second.toFixed(1)} a second`,
    `${timings.draft_n_accepted} from drafts`,
    reason === "length" && "the context is full",
  ];
  return facts.filter(Boolean).join(" · ");
}

async function answer(asked, bubble, reply) {
  const body = JSON.stringify({ model, messages: asked });
  const response = await call("chat", { method: "POST", body, signal: running.signal });
  for await (const event of events(response)) {
    if (event.error) throw new Error(event.error.message);
    if (event.type === "Finished") return summary(event);
    if (event.type !== "Delta") continue;
    reply.content += event.text;
    const characters = [...event.text]; // The node counts code points.
    const drafted = event.drafted && html("mark", "", characters.splice(0, event.drafted).join(""));
    add(bubble, event.reasoning && html("span", "quiet", event.reasoning), drafted, characters.join(""));
  }
  throw new Error("The node stopped in mid-answer.");
}

async function ask(content) {
  const asked = [...messages, { role: "user", content }];
  const reply = { role: "assistant", content: "" };
  const bubble = html("p", "assistant");
  hint.remove();
  transcript.append(html("p", "user", content), bubble);
  transcript.scrollTop = transcript.scrollHeight;
  running = new AbortController();
  write("send", "Stop");
  byId("clear").hidden = true;
  try {
    add(transcript, html("small", "summary", await answer(asked, bubble, reply)));
  } catch (error) {
    const stopped = running.signal.aborted;
    add(transcript, html("small", stopped ? "summary" : "error", stopped ? "stopped" : error.message));
    if (!stopped && !reply.content) byId("question").value ||= content;
  }
  if (reply.content) messages = [...asked, reply];
  running = undefined;
  write("send", "Send");
  byId("clear").hidden = false;
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = byId("question").value;
  if (running) running.abort();
  else if (model && content.trim()) {
    byId("question").value = "";
    ask(content);
  }
});

byId("question").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("ask").requestSubmit();
});

byId("example").addEventListener("click", () => model && ask(EXAMPLE));

byId("clear").addEventListener("click", () => {
  messages = [];
  transcript.replaceChildren(hint);
  byId("clear").hidden = true;
});
