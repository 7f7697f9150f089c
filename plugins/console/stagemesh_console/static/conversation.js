// Asking for an answer: which turns are sent, and what the node's events make of the turn.

import { call, counted, unanswered } from "./page.js";

// A small model can loop for ever, so an answer pauses here until the user has it go on.
const TOKENS = { plain: 1024, reasoning: 8192 };

const TOO_MUCH = ["context_length_exceeded", "limit_exceeded", "request_too_large"];

// A message that met one of these would meet it again. The other failures are not the message's.
const REFUSALS = [400, 413, 500];

export const isLeftOut = (turn) => turn.refused && !turn.text;

// The index of the oldest turn that fitted when a model last answered. Another model starts anew.
export function firstSeen(turns, model) {
  const last = turns.findLast((turn) => turn.model);
  return model && last?.model !== model ? 0 : Math.max(turns.findIndex((turn) => turn.id === last?.since), 0);
}

function parts(text, images) {
  return [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
}

function messages(turns) {
  return turns
    .filter((turn) => !isLeftOut(turn))
    .flatMap(({ question, images, text, reasoning }) => [
      { role: "user", content: images.length ? parts(question, images) : question },
      ...(text || reasoning ? [{ role: "assistant", content: text, reasoning }] : []),
    ]);
}

// Leaves out the oldest turns, for as long as the conversation is too long.
async function open(turns, model, limit, signal) {
  for (let first = firstSeen(turns, model); ; first++) {
    const body = JSON.stringify({ model, messages: messages(turns.slice(first)), max_tokens: limit });
    try {
      const response = await call("console/chat", { method: "POST", body, signal });
      Object.assign(turns.at(-1), { model, since: turns[first].id });
      return response;
    } catch (error) {
      if (!TOO_MUCH.includes(error.code) || first === turns.length - 1) throw error;
    }
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let chunk; !(chunk = await reader.read().catch(unanswered)).done; ) {
    const lines = (unread + chunk.value).split("\n");
    unread = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
  }
}

function extend(turn, { text = "", reasoning = "", drafted = 0 }) {
  const start = turn.text.length;
  const end = start + [...text].slice(0, drafted).join("").length; // The node counts code points.
  if (end > start) turn.drafts.push([turn.drafts.at(-1)?.[1] === start ? turn.drafts.pop()[0] : start, end]);
  turn.text += text;
  turn.reasoning += reasoning;
}

function ending({ reason, timings }, limit) {
  const cut = reason === "length";
  const facts = [
    counted(timings.predicted_n, "token"),
    `${timings.predicted_per_second.toFixed(1)} a second`,
    `${timings.draft_n_accepted} from drafts`,
    cut && (timings.predicted_n < limit ? "the context is full" : "paused"),
  ];
  return { note: facts.filter(Boolean).join(" · "), unfinished: cut };
}

// Answers the last of `turns`, or goes on with its answer. Until it ends, it reads as stopped.
export async function answer(turns, model, signal, changed) {
  const turn = turns.at(-1);
  const limit = TOKENS[model.abilities?.includes("reasoning") ? "reasoning" : "plain"];
  Object.assign(turn, { note: "stopped", unfinished: true, failed: false, refused: false, cutOff: "", reading: null });
  try {
    for await (const event of events(await open(turns, model.name, limit, signal))) {
      if (event.error) throw Object.assign(new Error(), event.error);
      if (event.type === "Finished") return Object.assign(turn, ending(event, limit));
      if (event.type === "Reading") turn.reading = event;
      if (event.type === "Delta") extend(turn, event);
      changed();
    }
    unanswered();
  } catch (error) {
    if (signal.aborted) return;
    // Leaving the page breaks the connection too, so this is said but not stored.
    if (!error.status) return Object.assign(turn, { cutOff: error.message });
    const full = error.code === "context_length_exceeded" && turn.text;
    const note = full ? "This answer fills the context. Send a new message to go on." : error.message;
    Object.assign(turn, { note, failed: true, refused: REFUSALS.includes(error.status), unfinished: !full });
  }
}
