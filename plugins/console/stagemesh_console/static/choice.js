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

// The names by which a model can be chosen: its id, and then its presets'.
export const namesOf = ({ id }, presets) => [
  ...new Set([id, ...presets.filter(({ name, model }) => model === id && name !== "*").map(({ name }) => name)]),
];

// The chosen model, with the `name` that it was chosen by.
export function chosenOf(models, presets) {
  const first = models.find((model) => model.purpose === "generate") ?? models[0];
  if (chosen === null && first?.replicas.length) choose(first.id);
  const name = chosen ?? first?.id;
  const names = [...new Set([...models.flatMap((model) => namesOf(model, presets)), name])].filter(Boolean);
  fill("models", names.map((each) => new Option(each, each)));
  menu.hidden = !name;
  if (!name) return undefined;
  if (menu.value !== name) menu.value = name;
  const model = models.find(({ id }) => id === name) ?? models.find((each) => namesOf(each, presets).includes(name));
  return { id: name, state: "unloaded", stages: [], replicas: [], ...model, name };
}
