// Polls the node, and hands what it says to each panel.

import { chatWith } from "./chat.js";
import { chosenOf, modelsOf } from "./choice.js";
import { showFigures } from "./figures.js";
import { keyAdded, showKeys } from "./keys.js";
import { showLibrary } from "./library.js";
import { forgetSecrets } from "./managing.js";
import { showMembers } from "./members.js";
import { dismissNews, hasNews, isJoining, noticeOf, noteLosses } from "./notice.js";
import { byId, call, operate, write } from "./page.js";
import { showRing } from "./ring.js";
import { showTimeline } from "./timeline.js";

const POLL_MS = 500;
const HIDDEN_POLLS = 10; // A hidden tab looks less often, but must not miss a loss.
const main = document.querySelector("main");
const PEOPLE_MS = 2000;
let latest;
let people; // the keys and members, for the operator

function showState(state, notice = "") {
  write("state", state);
  byId("state").dataset.state = state;
  write("notice", notice);
  byId("banner").hidden = !notice;
  byId("dismiss").hidden = !hasNews() || ["offline", "stopping"].includes(state);
}

function show() {
  const { started, status, frames, usage, caller, operator } = latest;
  const models = modelsOf(status);
  const model = chosenOf(models, status.presets);
  const headed = model?.head_id === status.node.id;
  main.classList.toggle("guest", !operator);
  if (operator) noteLosses(started, status);
  write("here", `on ${status.node.name}`);
  const own = status.draining ? "stopping" : isJoining(status) && "joining";
  showState(own || (model?.state ?? "no model"), noticeOf(status, models, model));
  showFigures(model);
  if (operator) {
    showRing(status, model);
    showTimeline(model, (headed && Object.hasOwn(frames, model.id) && frames[model.id]) || [], headed);
  }
  showLibrary(status, models, model, operator);
  showKeys(usage, people?.keys, operator, operator && !caller && !sessionStorage.getItem("operator"));
  showMembers(people?.members);
  chatWith(model, caller, operator);
}

const look = async (options) =>
  (await call("console/view", { signal: AbortSignal.timeout(10_000), ...options })).json();

// With the operator's key beside its own, a tab sees the whole mesh, and its chat stays whose it was.
async function widened(view) {
  const key = sessionStorage.getItem("operator");
  if (key === null || view.operator) return view;
  try {
    return { ...(await look({ key })), caller: view.caller };
  } catch (error) {
    if (error.status !== 401) throw error;
    sessionStorage.removeItem("operator");
    return view;
  }
}

// Only an owner has keys and members to manage. They change seldom, so they are asked for less often.
async function peopleOf({ operator, status }) {
  if (!operator || status.node.role !== "owner") return undefined;
  if (people && Math.abs(Date.now() - people.at) < PEOPLE_MS) return people;
  const read = async (path) => (await operate(path, { signal: AbortSignal.timeout(10_000) })).json();
  const [keys, { members }] = await Promise.all([read("api/keys"), read("api/members")]);
  return { keys, members, at: Date.now() };
}

addEventListener("managed", () => people && (people.at = 0));

// Returns whether to ask again without the user's help.
async function refresh() {
  const held = () => ["key", "operator"].map((name) => sessionStorage.getItem(name)).join();
  const used = held();
  try {
    latest = await widened(await look());
    people = await peopleOf(latest);
  } catch (error) {
    if (error.status === 401) return (await keyAdded(), used !== held()) || promote() || lock();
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

// A tab whose own key is refused goes on with the operator's, as when it has added the first key.
function promote() {
  const key = sessionStorage.getItem("operator");
  sessionStorage.removeItem("operator");
  if (key !== null) sessionStorage.setItem("key", key);
  return key !== null;
}

function lock() {
  sessionStorage.removeItem("key");
  forgetSecrets();
  dismissNews(); // it names nodes, which the next key may not see
  showState("locked");
  main.hidden = true;
  askForKey("This node needs an API key");
  return false;
}

async function poll(count = 0) {
  if ((document.hidden && count % HIDDEN_POLLS) || (await refresh())) setTimeout(poll, POLL_MS, count + 1);
}

function closeGate() {
  byId("gate").hidden = true;
  byId("question").focus();
}

// A key is kept only if it does what it was asked for.
byId("gate").addEventListener("submit", async (event) => {
  event.preventDefault();
  const [key, locked] = [byId("key").value.trim(), main.hidden];
  byId("gate").reset();
  try {
    if (!(await look({ key })).operator && !locked) throw new Error("That is not an admin key.");
  } catch (error) {
    return write("refusal", error.status === 401 ? "That key was refused. Try another." : error.message);
  }
  sessionStorage.setItem(locked ? "key" : "operator", key);
  await (locked ? poll() : refresh());
  closeGate();
});

byId("operate").addEventListener("click", () => askForKey("Managing the mesh needs an admin key"));
byId("cancel").addEventListener("click", closeGate);
byId("dismiss").addEventListener("click", () => {
  dismissNews();
  byId("question").focus();
  show();
});
byId("models").addEventListener("change", () => main.matches(".stale") || show());

poll();
