// The ring: an arc for each stage, as long as its share of the layers, and a list of the nodes.

import { byId, counted, fill, html, nodesOf, size, svg, write } from "./page.js";

const [INNER, OUTER] = [70, 100];
const MIDDLE = (INNER + OUTER) / 2;
const TIP = 0.022;
const GAP = 0.005;

export const hue = (index) => (index < 0 ? "idle" : `hue${index % 6}`);

const point = (turn, radius) => [
  radius * Math.sin(2 * Math.PI * turn),
  -radius * Math.cos(2 * Math.PI * turn),
];

// Shaped like an arrow, since frames go round one way.
function arc(start, end) {
  const [from, to] = [start + GAP - TIP / 2, end - GAP - TIP / 2];
  const large = Number(to - from > 0.5);
  return [
    `M${point(from, OUTER)}A${OUTER},${OUTER} 0 ${large} 1 ${point(to, OUTER)}`,
    `L${point(to + TIP, MIDDLE)}L${point(to, INNER)}`,
    `A${INNER},${INNER} 0 ${large} 0 ${point(from, INNER)}L${point(from + TIP, MIDDLE)}Z`,
  ].join("");
}

function drawRing(stages) {
  const layers = stages.at(-1)?.layer_end;
  if (!layers) {
    const outline = svg("circle", { r: MIDDLE, class: "empty" });
    return [outline, svg("text", { class: "caption" }, "no stages")];
  }
  const arcs = stages.map((stage, index) => {
    const [start, end] = [stage.layer_start / layers, stage.layer_end / layers];
    const [x, y] = point((start + end) / 2, MIDDLE);
    const shape = svg("path", { d: arc(start, end) }, svg("title", {}, stage.node));
    return svg("g", { class: hue(index) }, shape, svg("text", { x, y }, String(index + 1)));
  });
  const total = svg("text", { class: "total", y: -8 }, String(layers));
  return [...arcs, total, svg("text", { class: "caption", y: 20 }, "layers")];
}

function nodeRow(node, status, model) {
  const index = model?.stages.findIndex((stage) => stage.node_id === node.id) ?? -1;
  const replicas = model?.replicas ?? [];
  const stage = replicas.flatMap(({ stages }) => stages).find((each) => each.node_id === node.id);
  const idle = node.computes ? "no layers" : "client";
  const role = stage ? `layers ${stage.layer_start} to ${stage.layer_end - 1}` : idle;
  const link = node.transport ? `${node.rtt_ms.toFixed(1)} ms over ${node.transport}` : "";
  const facts = [
    stage?.memory && `${size(stage.memory)} used`,
    node.computes && `${size(node.memory_free)} free`,
    node.vram_free && `${size(node.vram_free)} free on GPU`,
    node === status.node ? "this node" : link,
  ];
  const head = replicas.some((replica) => replica.head_id === node.id) && html("span", "tag", "head");
  const twin = [...nodesOf(status).values()].some(({ id, name }) => name === node.name && id !== node.id);
  const body = html(
    "div",
    "",
    html("p", "", html("b", "", node.name), twin && html("span", "tag", node.id.slice(0, 8)), head, html("span", "role", role)),
    html("small", "", facts.filter(Boolean).join(" · ")),
    node.problem && html("small", "error", node.problem),
  );
  return html("li", hue(index), html("i", "", index >= 0 && String(index + 1)), body);
}

export function showRing(status, model) {
  const stages = model?.stages ?? [];
  const known = nodesOf(status);
  const staged = stages.map(
    ({ node_id: id, node: name }) => known.get(id) ?? { id, name, problem: "out of reach" },
  );
  const nodes = [...new Set([...staged, ...known.values()])];
  const facts = [
    counted(known.size, "node"),
    model?.replicas.length > 1 && `${model.replicas.length} replicas share the requests`,
    model?.ctx_size && `context ${model.ctx_size.toLocaleString("en")}`,
    model?.exact && "exact",
    model?.counters?.failovers && counted(model.counters.failovers, "failover"),
  ];
  write("shape", facts.filter(Boolean).join(" · "));
  byId("ring").classList.toggle("pending", model?.state !== "ready");
  fill("ring", drawRing(stages));
  fill("nodes", nodes.map((node) => nodeRow(node, status, model)));
}
