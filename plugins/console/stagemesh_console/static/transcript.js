// Draws the conversation, and follows its end unless the user has scrolled up to read.

import { firstSeen, isLeftOut } from "./conversation.js";
import { picture } from "./images.js";
import { markdown, verbatim } from "./markdown.js";
import { byId, copy, counted, fill, html, percent, progressBar } from "./page.js";
import { isUnderWay } from "./storage.js";

const transcript = byId("transcript");
const list = byId("turns");
const views = new Map(); // by the turn's id
let following = true;
let pressing = false; // the text must not move from under a click
let position = 0;

export function follow() {
  following = true;
  transcript.scrollTop = transcript.scrollHeight;
  position = transcript.scrollTop;
}

// Only a move upwards counts. The end also recedes when text arrives, or the box below grows.
function noteScrolling() {
  const atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 8;
  following = atEnd || (following && transcript.scrollTop >= position);
  position = transcript.scrollTop;
}

transcript.addEventListener("scroll", noteScrolling);
const sizes = new ResizeObserver(() => following && !pressing && follow());
sizes.observe(transcript);
sizes.observe(list);
transcript.addEventListener("pointerdown", () => (pressing = true));
for (const type of ["pointerup", "pointercancel", "pointermove"]) {
  addEventListener(type, ({ buttons }) => (pressing &&= buttons > 0));
}

// What stands under an answer that is under way.
function pending({ reading }, model) {
  const { processed: done = 0, total = 0 } = reading ?? {};
  if (model?.state !== "ready") return html("small", "pending", "Waiting for the model…");
  if (done === total) return html("small", "pending", "…");
  const amount = `${percent(done, total)} of ${counted(total, "token")}`;
  return progressBar({ what: "Reading the prompt", done, total, amount });
}

// What stands under any other.
function outcome(turn) {
  if (isUnderWay(turn)) return html("small", "pending", "Another tab is getting this answer…");
  const note = turn.cutOff || (isLeftOut(turn) ? `${turn.note} Later messages go without this one.` : turn.note);
  return html("small", turn.failed || turn.cutOff ? "error" : "summary", note);
}

function newView({ question, images }) {
  const button = (label) => html("button", "secondary small", label);
  const view = {
    thoughts: html("details", "quiet", html("summary", "", "Reasoning"), html("p", "")),
    reply: html("div", "assistant"),
    status: html("div", ""),
    raw: Object.assign(button("Raw"), { ariaPressed: "false", title: "Show the answer as the model wrote it" }),
    copier: Object.assign(button("Copy"), { title: "Copy the answer as the model wrote it" }),
  };
  view.raw.addEventListener("click", () => {
    view.raw.ariaPressed = view.raw.ariaPressed === "false";
    drawReply(view);
  });
  view.copier.addEventListener("click", () => copy(view.copier, view.turn.text, view.reply));
  const asked = html("p", "user", ...images.map((url) => picture(url, "Your image")), question);
  const foot = html("div", "foot", view.status, view.raw, view.copier);
  view.element = html("div", "turn", asked, view.thoughts, view.reply, foot);
  return view;
}

function drawReply(view) {
  const { text, drafts } = view.turn;
  fill(view.reply, (view.raw.ariaPressed === "true" ? verbatim : markdown)(text, drafts));
  view.drawn = text;
}

function draw(view, turn, status) {
  view.turn = turn;
  view.thoughts.hidden = !turn.reasoning;
  fill(view.thoughts.lastChild, [new Text(turn.reasoning)]);
  if (view.drawn !== turn.text) drawReply(view);
  view.raw.hidden = view.copier.hidden = !turn.text;
  fill(view.status, [status]);
}

// `running` is the turn that this tab is answering, if any.
export function showTurns(turns, running, model) {
  noteScrolling();
  const ids = new Set(turns.map(({ id }) => id));
  for (const [id, { element }] of views) if (!ids.has(id) && views.delete(id)) element.remove();
  const first = firstSeen(turns);
  for (const [index, turn] of turns.entries()) {
    if (!views.has(turn.id)) {
      views.set(turn.id, newView(turn));
      list.insertBefore(views.get(turn.id).element, list.children[index] ?? null);
    }
    const view = views.get(turn.id);
    draw(view, turn, turn === running ? pending(turn, model) : outcome(turn));
    view.element.classList.toggle("edge", index > 0 && index === first);
  }
  byId("hint").hidden = turns.length > 0;
  transcript.ariaBusy = Boolean(running);
}
