// The list of models, where the operator loads and unloads them.

import { choose, namesOf } from "./choice.js";
import { sentence } from "./notice.js";
import { byId, counted, fill, html, listed, operate, progressBar, size, write } from "./page.js";

const loads = new Map(); // by model: how to stop waiting for its load
const unloading = new Set();
const rows = new Map(); // kept from poll to poll, so that a button keeps the focus
let chosen;
let warned; // the model whose requests the user has been told of

async function load(id) {
  if (loads.has(id)) return;
  loads.set(id, new AbortController());
  if (!chosen.replicas.length && chosen.id !== id) choose(id);
  const { signal } = loads.get(id);
  await operate("api/models", { method: "POST", body: JSON.stringify({ model: id }), signal }).finally(() =>
    loads.delete(id),
  );
}

async function unload(id, row) {
  if (unloading.has(id)) return;
  if (row.requests && warned !== id) {
    warned = id;
    return drawWarning(id, row);
  }
  warned = undefined;
  unloading.add(id);
  loads.get(id)?.abort();
  try {
    await operate(`api/models/${encodeURIComponent(id)}`, { method: "DELETE" });
  } catch (error) {
    if (error.status !== 404) throw error; // It has gone since the page last looked.
  } finally {
    unloading.delete(id);
  }
}

function drawWarning(id, { warning, requests }) {
  if (warned === id && !requests) warned = undefined;
  write(warning, warned === id ? `Unloading ends ${counted(requests, "request")} under way. Press again to unload.` : "");
}

function newRow(id) {
  const row = { about: html("div", ""), warning: html("p", "error"), button: html("button", "secondary") };
  row.warning.role = "alert";
  row.element = byId("shelf").appendChild(html("li", "", html("div", "", row.about, row.warning), row.button));
  row.button.addEventListener("click", async () => {
    const verb = row.button.textContent;
    write("trouble", "");
    try {
      await (verb === "Load" ? load(id) : unload(id, row));
    } catch (error) {
      if (error.name !== "AbortError") write("trouble", `${id} was not ${verb.toLowerCase()}ed. ${error.message}`);
    }
  });
  return row;
}

function facts(model, { node, peers, lost }) {
  if (model.state === "lost") return `${lost[model.id]} is down`;
  if (model.state === "stored") {
    const holders = [node, ...peers].filter(({ stored }) => stored.includes(model.id));
    return holders.length ? `stored on ${listed(holders.map(({ name }) => name))}` : "stored";
  }
  const stages = model.replicas.flatMap((replica) => replica.stages);
  const names = stages.length ? stages.flatMap((stage) => stage.nodes) : [model.head].filter(Boolean);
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
  for (const [id, { element }] of rows) {
    if (models.some((each) => each.id === id)) continue;
    if (element.contains(document.activeElement)) byId("library").focus();
    element.remove();
    rows.delete(id);
  }
  for (const each of models) {
    if (!rows.has(each.id)) rows.set(each.id, newRow(each.id));
    const row = rows.get(each.id);
    const { about, button } = row;
    const own = each.replicas.find((replica) => replica.head_id === status.node.id);
    row.requests = own ? own.active_requests + own.queued_requests : 0;
    drawWarning(each.id, row);
    const why = ["waiting", "failed"].includes(each.state) && sentence(each.reason);
    const transfers = [each, ...each.stages].map(({ progress }) => progress).filter(Boolean);
    if (each.state === "loading" && !transfers.length) transfers.push({ what: "Starting" });
    const [, ...others] = namesOf(each, status.presets);
    const lines = [facts(each, status), others.length && `presets: ${listed(others)}`, why].filter(Boolean).map((line) => html("small", "", line));
    fill(about, [html("b", "", each.id), ...lines, ...transfers.map(progressBar)]);
    const verb = operator ? verbFor(each, status.node) : "";
    write(button, verb);
    button.ariaLabel = `${verb} ${each.id}`;
    button.hidden = !verb;
  }
  byId("library").hidden = !models.length;
  byId("operate").hidden = operator;
}
