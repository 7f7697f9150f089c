// Which model the page is about. Only the user changes that.

import { byId, fill } from "./page.js";

const menu = byId("models");
let chosen = sessionStorage.getItem("model");

export function choose(id) {
  chosen = id;
  sessionStorage.setItem("model", id);
}

menu.addEventListener("change", () => choose(menu.value));

// Each model once. Of its replicas, one that is ready stands for it, and this node's before others.
export function modelsOf({ models, stored, lost, node }) {
  const rank = (model) => 2 * (model.state !== "ready") + (model.head_id !== node.id);
  const ids = new Set([...models.map(({ id }) => id), ...Object.keys(lost), ...stored, ...node.stored]);
  return [...ids].map((id) => {
    const replicas = models.filter((model) => model.id === id).sort((a, b) => rank(a) - rank(b));
    const idle = stored.includes(id) || !Object.hasOwn(lost, id) ? "stored" : "lost";
    return { id, state: idle, stages: [], ...replicas[0], replicas };
  });
}

export function chosenOf(models) {
  const first = models.find((model) => model.purpose === "generate") ?? models[0];
  if (chosen === null && first?.replicas.length) choose(first.id);
  const id = chosen ?? first?.id;
  const ids = [...new Set([...models.map((model) => model.id), id])].filter(Boolean);
  fill("models", ids.map((each) => new Option(each, each)));
  menu.hidden = !id;
  if (!id) return undefined;
  if (menu.value !== id) menu.value = id;
  return models.find((model) => model.id === id) ?? { id, state: "unloaded", stages: [], replicas: [] };
}
