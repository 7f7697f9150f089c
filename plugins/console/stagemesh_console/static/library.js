// The list of models, where the operator loads and unloads them.

import { choose } from "./choice.js";
import { byId, call, fill, html, listed, progressBar, size, write } from "./page.js";

const loads = new Map(); // by model: how to stop waiting for its load
const rows = new Map(); // kept from poll to poll, so that a button keeps the focus
let chosen;

async function load(id) {
  if (loads.has(id)) return;
  loads.set(id, new AbortController());
  if (!chosen.replicas.length) choose(id);
  const { signal } = loads.get(id);
  await call("api/models", { method: "POST", body: JSON.stringify({ model: id }), signal }).finally(() =>
    loads.delete(id),
  );
}

async function unload(id) {
  loads.get(id)?.abort();
  await call(`api/models/${encodeURIComponent(id)}`, { method: "DELETE" });
}

function newRow(id) {
  const button = html("button", "secondary");
  button.addEventListener("click", async () => {
    const verb = button.textContent;
    write("trouble", "");
    try {
      await (verb === "Load" ? load(id) : unload(id));
    } catch (error) {
      if (error.name !== "AbortError") write("trouble", `${id} was not ${verb.toLowerCase()}ed. ${error.message}`);
    }
  });
  return html("li", "", html("div", ""), button);
}

function facts(model, { node, peers, lost }) {
  if (model.state === "lost") return `${lost[model.id]} is down`;
  if (model.state === "stored") {
    const holders = [node, ...peers].filter(({ stored }) => stored.includes(model.id));
    return `stored on ${listed(holders.map(({ name }) => name))}`;
  }
  const stages = model.replicas.flatMap((replica) => replica.stages);
  const names = stages.length ? stages.map((stage) => stage.node) : [model.head].filter(Boolean);
  const minutes = model.expires_in && Math.ceil(model.expires_in / 60);
  return [
    names.length ? `${model.state} on ${listed(names)}` : model.state,
    stages.length && size(stages.reduce((sum, stage) => sum + stage.memory, 0)),
    minutes && `unloads after ${minutes} min unused`,
  ].filter(Boolean).join(" · ");
}

// A node loads from its own store, and unloads what it was asked to serve.
function verbFor(model, node) {
  if (model.replicas.some(({ head_id: head }) => !head || head === node.id)) return "Unload";
  return !model.replicas.length && node.stored.includes(model.id) ? "Load" : "";
}

export function showLibrary(status, models, model, operator) {
  chosen = model;
  for (const [id, row] of rows) {
    if (models.some((each) => each.id === id)) continue;
    if (row.contains(document.activeElement)) byId("library").focus();
    row.remove();
    rows.delete(id);
  }
  for (const each of models) {
    if (!rows.has(each.id)) rows.set(each.id, byId("shelf").appendChild(newRow(each.id)));
    const [about, button] = rows.get(each.id).children;
    const transfers = [each, ...each.stages].map(({ progress }) => progress).filter(Boolean);
    if (each.state === "loading" && !transfers.length) transfers.push({ what: "Starting" });
    fill(about, [html("b", "", each.id), html("small", "", facts(each, status)), ...transfers.map(progressBar)]);
    const verb = operator ? verbFor(each, status.node) : "";
    write(button, verb);
    button.ariaLabel = `${verb} ${each.id}`;
    button.hidden = !verb;
  }
  byId("library").hidden = !models.length;
  byId("operate").hidden = operator;
}
