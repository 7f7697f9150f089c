// Who has used what, and the operator's keys.

import { confirmed, limitsIn, limitsOf, onSubmit, reveal } from "./managing.js";
import { byId, counted, html, operate, write } from "./page.js";

const form = byId("new-key");
let adding = Promise.resolve();
let first = false;

// The first key locks the page out, until its answer has come and the tab has kept it.
export const keyAdded = () => adding.catch(() => {});

function spent(row) {
  if (!row) return "not used yet";
  return [
    counted(row.requests, "request"),
    counted(row.prompt_tokens, "prompt token"),
    counted(row.completion_tokens, "completion token"),
    `${row.tokens_today.toLocaleString("en")} today`,
    row.active && `${row.active} running`,
  ].filter(Boolean).join(" · ");
}

function powers(key) {
  if (key.void) return "void: the node that made it was removed";
  return key.file ? `line ${key.line} of ${key.file}` : limitsOf(key.limits);
}

function warningFor(key, keys) {
  const last = key.admin && !key.void && !keys.some((each) => each !== key && each.admin && !each.void);
  const after = last ? " It is the last admin key, so only “mesh keys add” on a node's machine can then make one." : "";
  return `It stops working at once, at every node, and its requests end.${after}`;
}

function entry(name, key, row, keys) {
  const title = html("p", "", html("b", "", name), key?.admin && html("span", "tag", "admin"));
  const about = html("div", "", title, key && powers(key) && html("small", "", powers(key)), html("small", "", spent(row)));
  return key && !key.file ? revoking.row(name, name, about, warningFor(key, keys)) : html("li", "", about);
}

const revoking = confirmed("keys", "Revoke", (name) => operate(`api/keys/${encodeURIComponent(name)}`, { method: "DELETE" }));

// Only an owner's operator has a `listing`. The `usage` of a caller who is not the operator is its own.
export function showKeys(usage, listing, operator, keyless) {
  const keys = [...(listing?.keys ?? []), ...(listing?.in_files ?? [])];
  const used = new Map(usage.map((row) => [row.name, row]));
  const others = usage.filter((row) => !keys.some(({ name }) => name === row.name));
  // Two owners that were apart may each have made a key of one name, so keys are not filed by it.
  const rows = [
    ...keys.map((key) => entry(key.name, key, used.get(key.name), keys)),
    ...others.map((row) => entry(row.name, undefined, row)),
  ];
  revoking.draw(rows.length ? rows : [html("li", "quiet", "Nothing has been asked yet.")]);
  write("keys-title", listing ? "Keys and usage" : operator ? "Usage" : "Your usage");
  form.hidden = !listing;
  if (first !== keyless) form.elements.admin.checked = first = keyless;
  form.elements.admin.disabled = first;
  byId("first-key").hidden = !first;
  showLimits();
}

function showLimits() {
  const limits = form.querySelector("fieldset");
  limits.hidden = limits.disabled = form.elements.admin.checked;
}

form.elements.admin.addEventListener("change", showLimits);

onSubmit(form, "keys", () => {
  const [name, admin, own] = [form.elements.name.value.trim(), form.elements.admin.checked, first];
  const body = JSON.stringify({ name, admin, limits: admin ? {} : limitsIn(form) });
  adding = operate("api/keys", { method: "POST", body }).then(async (response) => {
    const { key } = await response.json();
    if (own) sessionStorage.setItem("key", key);
    reveal("keys", `The key of ${name}. It cannot be shown again.`, key);
  });
  return adding;
});
