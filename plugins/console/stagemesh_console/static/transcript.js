// Draws the conversation, and follows its end unless the user has scrolled up to read.

import { picture } from "./images.js";
import { markdown } from "./markdown.js";
import { byId, counted, fill, html, percent, progressBar } from "./page.js";

const transcript = byId("transcript");
const list = byId("turns");
let following = true;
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
const sizes = new ResizeObserver(() => following && follow());
sizes.observe(transcript);
sizes.observe(list);

// What stands under an answer that is under way.
function pending({ reading }, model) {
  const { processed: done = 0, total = 0 } = reading ?? {};
  if (model?.state !== "ready") return html("small", "pending", "Waiting for the model…");
  if (done === total) return html("small", "pending", "…");
  const amount = `${percent(done, total)} of ${counted(total, "token")}`;
  return progressBar({ what: "Reading the prompt", done, total, amount });
}

function draw(element, turn, footer) {
  if (!element.children.length) {
    const thoughts = html("details", "quiet", html("summary", "", "Reasoning"), html("p", ""));
    const asked = html("p", "user", ...turn.images.map((url) => picture(url, "Your image")), turn.question);
    element.append(asked, thoughts, html("div", "assistant"), html("div", ""));
  }
  const [, thoughts, reply, foot] = element.children;
  thoughts.hidden = !turn.reasoning;
  if (thoughts.lastChild.textContent !== turn.reasoning) thoughts.lastChild.textContent = turn.reasoning;
  fill(reply, markdown(turn.text, turn.drafts));
  fill(foot, [footer ?? html("small", turn.failed ? "error" : "summary", turn.note)]);
}

// Earlier turns do not change, so they are drawn once.
export function showTurns({ turns, first }, running, model) {
  noteScrolling();
  for (let index = Math.max(list.children.length - 1, 0); index < turns.length; index++) {
    const element = list.children[index] ?? list.appendChild(html("div", "turn"));
    draw(element, turns[index], running && index === turns.length - 1 ? pending(turns[index], model) : null);
  }
  const edge = list.querySelector(".edge");
  if (edge !== list.children[first]) edge?.classList.remove("edge");
  if (first) list.children[first].classList.add("edge");
  byId("hint").hidden = turns.length > 0;
  transcript.ariaBusy = running;
}

export const clearTurns = () => list.replaceChildren();
