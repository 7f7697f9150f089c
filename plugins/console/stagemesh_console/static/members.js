// The mesh's members, where the operator invites and removes them.

import { confirmed, limitsIn, limitsOf, onSubmit, reveal } from "./managing.js";
import { byId, html, listed, operate, write } from "./page.js";

const form = byId("invite");
const ROLES = {
  client: "A client can ask, within these limits. It sees no one else's text.",
  worker: "A worker computes layers, and can read the text that passes through them.",
  owner: "An owner can do all that this node can, and read every conversation.",
};

const removing = confirmed("members", "Remove", async (id) => {
  const { removed, invited } = await (await operate(`api/members/${id}`, { method: "DELETE" })).json();
  const stay = invited.length ? ` Those whom it invited stay: ${listed(invited.map(({ name }) => name))}.` : "";
  write("members-news", `${removed.name} was removed.${stay}`);
});

function entry(member) {
  const tags = [member.role, member.id.slice(0, 8)].map((text) => html("span", "tag", text));
  const facts = [member.this ? "this node" : member.connected ? "connected" : "away", limitsOf(member.limits)];
  const title = html("p", "", html("b", "", member.name), ...tags);
  const about = html("div", "", title, html("small", "", facts.filter(Boolean).join(" · ")));
  const warning =
    member.role === "owner"
      ? "It is shut out for good. The keys that it made stop working, as do all invitations so far."
      : "It is shut out for good, and the invitation that it used stops working.";
  return member.this ? html("li", "", about) : removing.row(member.id, member.name, about, warning);
}

export function showMembers(members) {
  byId("members").hidden = !members;
  removing.draw((members ?? []).map(entry));
  showRole();
}

function showRole() {
  const [role, limits] = [form.elements.role.value, form.querySelector("fieldset")];
  limits.hidden = limits.disabled = role !== "client";
  write("role-means", ROLES[role]);
}

form.elements.role.addEventListener("change", showRole);

onSubmit(form, "members", async () => {
  const { role, expires, uses } = form.elements;
  const body = {
    role: role.value,
    expires: Number(expires.value) || null,
    uses: uses.valueAsNumber || null,
    limits: role.value === "client" ? limitsIn(form) : {},
  };
  const { token } = await (await operate("api/invitations", { method: "POST", body: JSON.stringify(body) })).json();
  const command = body.role === "client" ? "client" : "serve";
  reveal("members", `Run this on the new ${body.role}'s machine.`, `mesh ${command} --join ${token}`);
});
