// What has happened to the chosen model, and what happens next, in plain words.

import { listed, nodesOf, sharesOf } from "./page.js";

// The stages that each replica was last ready on, as one run of this node has seen them.
let known = {};

// The stages whose nodes have left, until the user has read that.
let news = JSON.parse(sessionStorage.getItem("news")) ?? [];

function tell(losses) {
  news = losses;
  sessionStorage.setItem("news", JSON.stringify(news));
}

export const hasNews = () => news.length > 0;

export const dismissNews = () => tell([]);

// A node that is stopping, or has just started, lacks its peers though they are well.
export function noteLosses(started, status) {
  if (known.started !== started || status.draining) known = { started, stages: [] };
  const present = nodesOf(status);
  const isHere = (stage) => present.has(stage.node_id);
  if (!known.stages.every(isHere)) tell([...news, ...known.stages.filter((stage) => !isHere(stage))]);
  const stagesOf = ({ id: model, head_id: head, state, stages }) =>
    state === "ready"
      ? sharesOf(stages).map(({ node, node_id }) => ({ model, head, node, node_id }))
      : known.stages.filter((stage) => stage.model === model && stage.head === head);
  known.stages = status.models.flatMap(stagesOf).filter(isHere);
}

function newsOf(status, models) {
  const present = nodesOf(status);
  const names = (back) =>
    listed(new Map(news.filter((each) => present.has(each.node_id) === back).map((each) => [each.node_id, each.node])).values());
  const [away, back] = [names(false), names(true)];
  const moved = models.filter(({ id, state }) => state === "ready" && news.some(({ model }) => model === id));
  return [
    away && `${away} left the mesh.`,
    back && `${back} left the mesh, and came back.`,
    ...moved.map(({ id, stages }) => `${id} now runs on ${listed(stages.flatMap((stage) => stage.nodes))}.`),
  ];
}

export const sentence = (text) => text && `${text[0].toUpperCase()}${text.slice(1).replace(/\.?$/, ".")}`;

// A node that has just started cannot yet say what the mesh serves.
export const isJoining = ({ ready, models }) => !ready && !models.length;

export function noticeOf(status, models, model) {
  if (status.draining) return `${status.node.name} is stopping. It finishes the answers under way first.`;
  if (isJoining(status)) return `${status.node.name} has not reached all the mesh's other members yet.`;
  return [...newsOf(status, models), ...stateOf(status, model)].filter(Boolean).join(" ");
}

function stateOf(status, model) {
  if (!model) return ["This mesh has no model yet. Get one with “mesh pull REF”, and it will appear here."];
  const { id, state } = model;
  const reason = sentence(model.reason);
  const words = {
    ready: () => [model.purpose !== "generate" && `${id} does not chat: its purpose is to ${model.purpose}.`],
    // After a failover the reason is the broken link's own error, which is for the log.
    loading: () =>
      model.counters?.failovers
        ? [`${id} is loading again. Answers under way will then go on.`]
        : [`${id} is loading.`, reason, "A message waits until it is ready."],
    waiting: () => [`${id} is waiting.`, reason, "It loads by itself once it can."],
    failed: () => [`${id} has failed.`, reason, "It will be started again."],
    lost: () => [`${id} was served by ${status.lost[id]}, which is down. It is back when that node is.`],
    stored: () => [
      `${id} is not loaded.`,
      status.stored.includes(id) ? "A message loads it." : "The operator can load it, under Models.",
    ],
    unloaded: () => [`${id} is no longer served. Load it again, or choose another model.`],
  };
  return words[state]();
}
