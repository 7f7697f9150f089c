// The conversation: its turns, their place in the browser's storage, and asking for an answer.

import { call, counted, unanswered } from "./page.js";

// A small model can loop for ever, so an answer pauses here until the user has it go on.
const TOKENS = { plain: 1024, reasoning: 8192 };

const TOO_MUCH = ["context_length_exceeded", "limit_exceeded", "request_too_large"];

// `first` is the oldest turn that still fits the context of `model`.
const empty = () => ({ turns: [], first: 0, model: "" });

export const conversation = empty();

export function restore() {
  Object.assign(conversation, empty(), JSON.parse(localStorage.getItem("conversation")));
}

// Returns whether there was room.
export function keep() {
  try {
    localStorage.setItem("conversation", JSON.stringify(conversation));
    return true;
  } catch {
    return false;
  }
}

export function forget() {
  localStorage.removeItem("conversation");
  restore();
}

export function begin(question, images) {
  conversation.turns.push({ question, images, text: "", reasoning: "", drafts: [] });
}

function parts(text, images) {
  return [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
}

function messages() {
  const turns = conversation.turns.slice(conversation.first);
  return turns
    .filter((turn) => turn.text || !turn.failed) // what was refused once would be refused again
    .flatMap(({ question, images, text, reasoning }) => [
      { role: "user", content: images.length ? parts(question, images) : question },
      ...(text || reasoning ? [{ role: "assistant", content: text, reasoning }] : []),
    ]);
}

// Leaves out the oldest turns, for as long as the conversation is too long.
async function open(model, limit, signal) {
  if (conversation.model !== model) Object.assign(conversation, { model, first: 0 });
  for (const { first } = conversation; ; conversation.first++) {
    const body = JSON.stringify({ model, messages: messages(), max_tokens: limit });
    try {
      return await call("console/chat", { method: "POST", body, signal });
    } catch (error) {
      if (TOO_MUCH.includes(error.code) && conversation.first < conversation.turns.length - 1) continue;
      conversation.first = first;
      throw error;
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

// Answers the last turn, or goes on with its answer. Until it ends, the turn reads as stopped.
export async function answer(model, signal, changed) {
  const turn = conversation.turns.at(-1);
  const limit = TOKENS[model.abilities?.includes("reasoning") ? "reasoning" : "plain"];
  Object.assign(turn, { note: "stopped", unfinished: true, failed: false, reading: null });
  changed();
  try {
    for await (const event of events(await open(model.id, limit, signal))) {
      if (event.error) throw new Error(event.error.message);
      if (event.type === "Finished") return Object.assign(turn, ending(event, limit));
      if (event.type === "Reading") turn.reading = event;
      if (event.type === "Delta") extend(turn, event);
      changed();
    }
    unanswered();
  } catch (error) {
    if (signal.aborted) return;
    const full = error.code === "context_length_exceeded" && turn.text;
    const note = full ? "This answer fills the context. Send a new message to go on." : error.message;
    Object.assign(turn, { note, failed: true, unfinished: !full });
  }
}
