// What has happened to the chosen model, and what happens next, in plain words.

import { listed, nodesOf } from "./page.js";

const NEWS_SECONDS = 30;

// The stages that the model was last ready on, and the nodes that it has lost since.
let known = {};

function lostNodes(now, status, model) {
  if (known.id !== model.id || now > known.until) known = { id: model.id, stages: [], lost: [] };
  const present = nodesOf(status);
  const gone = known.stages.filter((stage) => !present.has(stage.node_id));
  if (gone.length) known.lost = gone;
  known.lost = known.lost.filter((stage) => !present.has(stage.node_id));
  if (gone.length || model.state !== "ready") known.until = now + NEWS_SECONDS;
  if (model.state === "ready") known.stages = model.stages;
  return known.lost.map((stage) => stage.node);
}

const sentence = (text) => text && `${text[0].toUpperCase()}${text.slice(1).replace(/\.?$/, ".")}`;

export function noticeOf(now, status, model) {
  if (status.draining) return `${status.node.name} is stopping. It finishes the answers under way first.`;
  if (!model) return "This mesh has no model yet. Get one with “mesh pull REF”, and it will appear here.";
  const { id, state } = model;
  const lost = listed(lostNodes(now, status, model));
  const left = lost && `${lost} left the mesh.`;
  const reason = sentence(model.reason);
  const words = {
    ready: () => [
      lost && `${left} ${id} now runs on ${listed(model.stages.map((stage) => stage.node))}.`,
      model.purpose !== "generate" && `${id} does not chat: its purpose is to ${model.purpose}.`,
    ],
    loading: () =>
      lost
        ? [left, `${id} is loading on the other nodes. Answers under way will then go on.`]
        : [`${id} is loading.`, reason, "A message waits until it is ready."],
    waiting: () => [left, `${id} is waiting.`, reason, "It loads by itself once it can."],
    failed: () => [`${id} has failed.`, reason, "It will be started again."],
    lost: () => [`${id} was served by ${status.lost[id]}, which is down. It is back when that node is.`],
    stored: () => [
      left,
      `${id} is not loaded.`,
      status.stored.includes(id) ? "A message loads it." : "The operator can load it, under Models.",
    ],
    unloaded: () => [`${id} is no longer served. Load it again, or choose another model.`],
  };
  return words[state]().filter(Boolean).join(" ");
}
