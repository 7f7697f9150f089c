// The chat's controls.

import { choose } from "./choice.js";
import { answer, begin, conversation, forget, keep, restore } from "./conversation.js";
import { attached, attachFor, detach } from "./images.js";
import { byId, write } from "./page.js";
import { clearTurns, follow, showTurns } from "./transcript.js";

const EXAMPLE = `Fix the typo in this function. Reply with only the code.

def checkout(basket, discount):
    total = 0
    for item in basket:
        total += item.cost * item.count
    if total > FREE_DELIVERY:
        retrun total * (1 - discount)
    return total + DELIVERY`;

const question = byId("question");
let model;
let running;
let frame;

export function chatWith(chosen) {
  model = chosen;
  attachFor(model);
  byId("send").disabled = !model && !running;
  if (running) showSoon();
}

function show() {
  const last = conversation.turns.at(-1);
  showTurns(conversation, Boolean(running), model);
  write("send", running ? "Stop" : "Send");
  write("resume", last?.text || last?.reasoning ? "Continue" : "Try again");
  byId("resume").hidden = Boolean(running) || !last?.unfinished;
  byId("clear").hidden = Boolean(running) || !last;
}

function showSoon() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(show);
}

function save() {
  write("mishap", keep() ? "" : "The browser has no room for more of this chat, so a reload will lose its end.");
}

async function run() {
  choose(model.id);
  running = new AbortController();
  const answered = answer(model, running.signal, showSoon);
  save();
  show();
  follow();
  await answered;
  running = undefined;
  save();
  show();
}

function ask(content) {
  begin(content, attached());
  detach();
  run();
}

// These buttons hide when they are pressed, and would take the focus with them.
function onPress(id, act) {
  byId(id).addEventListener("click", () => {
    question.focus();
    act();
  });
}

onPress("example", () => model && ask(EXAMPLE));
onPress("resume", () => model && run());
onPress("clear", () => {
  forget();
  write("mishap", "");
  showAfresh();
});

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else if (model && (question.value.trim() || attached().length)) {
    ask(question.value);
    question.value = "";
  }
});

question.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("ask").requestSubmit();
});

function showAfresh() {
  restore();
  clearTurns();
  show();
}

addEventListener("pagehide", () => running && keep());
addEventListener("storage", ({ key }) => key === "conversation" && !running && showAfresh()); // another tab
showAfresh();
