// The chat's controls.

import { choose } from "./choice.js";
import { answer, isLeftOut } from "./conversation.js";
import { allRead, attached, attachFor, detach, putInTray } from "./images.js";
import { byId, counted, write } from "./page.js";
import { Chat, isUnderWay, RENEW_MS } from "./storage.js";
import { follow, showTurns } from "./transcript.js";

const EXAMPLE = `Fix the typo in this function. Reply with only the code.

def checkout(basket, discount):
    total = 0
    for item in basket:
        total += item.cost * item.count
    if total > FREE_DELIVERY:
        retrun total * (1 - discount)
    return total + DELIVERY`;

const question = byId("question");
let chat;
let model;
let running; // the turn that this tab is answering, and how to stop it
let frame;

// `caller` stands for the tab's key.
export function chatWith(chosen, caller, operator) {
  model = chosen;
  if (chat?.caller !== caller) {
    running?.keep(false);
    running?.stop();
    // Once the node asks for keys, nobody could open the chat that was held with none.
    if (operator && chat?.caller === "") chat.giveTo(caller);
    chat = new Chat(caller);
  }
  attachFor(model);
  show();
}

function show() {
  const { turns, unreadable } = chat;
  const last = turns.at(-1);
  showTurns(turns, running?.turn, model);
  write("send", running ? "Stop" : "Send");
  byId("send").disabled = !model && !running;
  write("resume", last?.text || last?.reasoning ? "Continue" : "Try again");
  byId("resume").hidden = Boolean(running) || !last?.unfinished || isUnderWay(last);
  byId("clear").hidden = Boolean(running) || !(last || unreadable);
  byId("cleared").hidden = !chat.canUndo;
  const troubles = [
    chat.isFull && "The browser has no room for more of this chat, so a reload will lose its end.",
    unreadable && `This page cannot read ${counted(unreadable, "stored item")} of this chat, damaged or from a newer version.`,
  ];
  write("unkept", troubles.filter(Boolean).join(" "));
}

function showSoon() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(show);
}

// Answers the last turn.
async function run() {
  choose(model.name);
  const [owner, turn, stopping] = [chat, chat.turns.at(-1), new AbortController()];
  const keep = (underWay) => owner.keep(turn, underWay) || stopping.abort(); // another tab has taken it
  const answered = answer([...chat.turns], model, stopping.signal, showSoon);
  const renewing = setInterval(keep, RENEW_MS, true);
  running = { turn, keep, stop: () => stopping.abort() };
  keep(true);
  show();
  follow();
  await answered;
  clearInterval(renewing);
  running = undefined;
  keep(false);
  show();
}

async function ask(content) {
  const turn = chat.begin(content, attached());
  detach();
  await run();
  if (!isLeftOut(turn) || question.value || attached().length) return;
  question.value = turn.question;
  for (const [index, url] of turn.images.entries()) putInTray(url, `image ${index + 1}`);
}

// These buttons hide when they are pressed, and would take the focus with them.
function onPress(id, act) {
  byId(id).addEventListener("click", () => {
    question.focus();
    write("mishap", "");
    act();
    show();
  });
}

onPress("example", () => model && ask(EXAMPLE));
onPress("resume", () => model && run());
onPress("clear", () => chat.clear());
onPress("undo", () => chat.undo());

byId("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.stop();
  if (!(await allRead()) || running || !model || !(question.value.trim() || attached().length)) return;
  write("mishap", "");
  ask(question.value);
  question.value = "";
});

question.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running && !event.repeat) byId("ask").requestSubmit();
});

function catchUp() {
  if (!chat) return;
  chat.load();
  if (running && !chat.turns.includes(running.turn)) running.stop();
  showSoon();
}

addEventListener("pagehide", () => running?.keep(false));
addEventListener("pageshow", catchUp);
addEventListener("storage", catchUp);
