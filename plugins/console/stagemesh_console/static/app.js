// Polls the node, and hands what it says to each panel.

import { chatWith } from "./chat.js";
import { showFigures } from "./figures.js";
import { byId, call, fill, write } from "./page.js";
import { showRing } from "./ring.js";
import { showTimeline } from "./timeline.js";

const POLL_MS = 500;
const main = document.querySelector("main");

function chosenModel(models) {
  const menu = byId("models");
  const chosen = menu.value;
  const replicated = (model) => models.some((other) => other !== model && other.id === model.id);
  const names = models.map((model) => (replicated(model) ? `${model.id} on ${model.head}` : model.id));
  fill("models", names.map((name) => new Option(name, name)));
  if (menu.value !== chosen && names.includes(chosen)) menu.value = chosen;
  menu.hidden = !models.length;
  return models[menu.selectedIndex];
}

function showState(state, notice = "") {
  write("state", state);
  byId("state").dataset.state = state;
  write("notice", notice);
  byId("notice").hidden = !notice;
}

function show({ now, status, frames }) {
  const model = chosenModel(status.models);
  const headed = model?.head === status.node.name;
  const own = (headed && Object.hasOwn(frames, model.id) && frames[model.id]) || [];
  write("here", `on ${status.node.name}`);
  if (status.draining) showState("stopping");
  else if (!model) showState("no model", "This mesh serves no model yet. Add one with mesh load.");
  else showState(model.state, model.reason && `${model.id} is not ready: ${model.reason}`);
  showFigures(now, model, own);
  showRing(status, model);
  showTimeline(model, own, headed);
  chatWith(model?.id);
}

// Returns whether to ask again without the user's help.
async function refresh() {
  let view;
  try {
    view = await (await call("view", { signal: AbortSignal.timeout(10_000) })).json();
  } catch (error) {
    if (error.status === 401) return askForKey();
    showState("offline", error.status ? error.message : "This node does not answer. Trying again.");
    main.classList.add("stale");
    return true;
  }
  main.hidden = false;
  main.classList.remove("stale");
  show(view);
  return true;
}

function askForKey() {
  if (sessionStorage.getItem("key")) write("refusal", "That key was refused. Try another.");
  sessionStorage.removeItem("key");
  showState("locked");
  main.hidden = true;
  byId("gate").hidden = false;
  byId("key").focus();
  return false;
}

async function poll() {
  if (document.hidden || (await refresh())) setTimeout(poll, POLL_MS);
}

byId("gate").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("gate").reset();
  byId("gate").hidden = true;
  poll();
});

poll();
