// Polls the node, and hands what it says to each panel.

import { chatWith } from "./chat.js";
import { chosenOf, modelsOf } from "./choice.js";
import { showFigures } from "./figures.js";
import { showLibrary } from "./library.js";
import { noticeOf } from "./notice.js";
import { byId, call, write } from "./page.js";
import { showRing } from "./ring.js";
import { showTimeline } from "./timeline.js";

const POLL_MS = 500;
const main = document.querySelector("main");
let latest;

function showState(state, notice = "") {
  write("state", state);
  byId("state").dataset.state = state;
  write("notice", notice);
  byId("notice").hidden = !notice;
}

function show() {
  const { now, status, frames, operator } = latest;
  const models = modelsOf(status);
  const model = chosenOf(models);
  const headed = model?.head_id === status.node.id;
  write("here", `on ${status.node.name}`);
  showState(status.draining ? "stopping" : (model?.state ?? "no model"), noticeOf(now, status, model));
  showFigures(model);
  showRing(status, model);
  showTimeline(model, (headed && Object.hasOwn(frames, model.id) && frames[model.id]) || [], headed);
  showLibrary(status, models, model, operator);
  chatWith(model);
}

const look = async (options) =>
  (await call("console/view", { signal: AbortSignal.timeout(10_000), ...options })).json();

// Returns whether to ask again without the user's help.
async function refresh() {
  try {
    latest = await look();
  } catch (error) {
    if (error.status === 401) return lock();
    const name = latest?.status.node.name ?? "This node";
    const silence = `${name} does not answer. It may have stopped. This page goes on by itself when it is back.`;
    showState("offline", error.status ? error.message : silence);
    main.classList.add("stale");
    return true;
  }
  main.hidden = false;
  main.classList.remove("stale");
  show();
  return true;
}

function askForKey(title) {
  write("wanted", title);
  write("refusal", "It is kept in this tab only.");
  byId("cancel").hidden = main.hidden;
  byId("gate").hidden = false;
  byId("key").focus();
}

function lock() {
  sessionStorage.removeItem("key");
  showState("locked");
  main.hidden = true;
  askForKey("This node needs an API key");
  return false;
}

async function poll() {
  if (document.hidden || (await refresh())) setTimeout(poll, POLL_MS);
}

function closeGate() {
  byId("gate").hidden = true;
  byId("question").focus();
}

// A key replaces the one that is kept only if it does what it was asked for.
byId("gate").addEventListener("submit", async (event) => {
  event.preventDefault();
  const [key, locked] = [byId("key").value.trim(), main.hidden];
  byId("gate").reset();
  try {
    if (!(await look({ key })).operator && !locked) throw new Error("That key is not in the node's --admin-key-file.");
  } catch (error) {
    return write("refusal", error.status === 401 ? "That key was refused. Try another." : error.message);
  }
  sessionStorage.setItem("key", key);
  if (locked) await poll();
  closeGate();
});

byId("operate").addEventListener("click", () => askForKey("Loading models needs the operator's key"));
byId("cancel").addEventListener("click", closeGate);
byId("models").addEventListener("change", () => main.matches(".stale") || show());

poll();
