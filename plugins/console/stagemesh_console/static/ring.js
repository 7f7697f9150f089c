// The ring: an arc for each stage, as long as its share of the layers, and a list of the nodes.
// The nodes that share a stage each have a band of its arc, as wide as their share.

import { byId, counted, fill, html, nodesOf, percent, sharesOf, size, svg, write } from "./page.js";

const [INNER, OUTER] = [70, 100];
const MIDDLE = (INNER + OUTER) / 2;
const TIP = 0.022;
const GAP = 0.005;

export function hue(stages, id) {
  const index = sharesOf(stages).findIndex((share) => share.node_id === id);
  return index < 0 ? "idle" : `hue${index % 6}`;
}

const point = (turn, radius) => [
  radius * Math.sin(2 * Math.PI * turn),
  -radius * Math.cos(2 * Math.PI * turn),
];

// Shaped like an arrow, since frames go round one way.
function arc(start, end, inner, outer) {
  const [from, to] = [start + GAP - TIP / 2, end - GAP - TIP / 2];
  const large = Number(to - from > 0.5);
  const edge = (turn, radius) => point(turn + TIP * (1 - Math.abs(radius - MIDDLE) / (OUTER - MIDDLE)), radius);
  const tip = Math.min(Math.max(MIDDLE, inner), outer);
  return [
    `M${edge(from, outer)}A${outer},${outer} 0 ${large} 1 ${edge(to, outer)}`,
    `L${edge(to, tip)}L${edge(to, inner)}`,
    `A${inner},${inner} 0 ${large} 0 ${edge(from, inner)}L${edge(from, tip)}Z`,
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
    let inner = OUTER;
    const bands = stage.shares.map(({ node, node_id: id, share }) => {
      const outer = inner;
      inner -= share * (OUTER - INNER);
      return svg("path", { class: hue(stages, id), d: arc(start, end, inner, outer) }, svg("title", {}, node));
    });
    return svg("g", {}, ...bands, svg("text", { x, y }, String(index + 1)));
  });
  const total = svg("text", { class: "total", y: -8 }, String(layers));
  return [...arcs, total, svg("text", { class: "caption", y: 20 }, "layers")];
}

function roleOf({ share, stage }) {
  const layers = `layers ${stage.layer_start} to ${stage.layer_end - 1}`;
  return stage.shares.length > 1 ? `${percent(share, 1)} of ${layers}` : layers;
}

// Only in a shared stage does a node wait for others in mid-frame.
function timeOf({ stage, computing_seconds: computing, waiting_seconds: waiting }) {
  if (stage.shares.length < 2 || !(computing + waiting)) return "";
  const bar = Object.assign(html("meter", ""), { value: computing / (computing + waiting) });
  const seconds = (value) => `${value.toFixed(value < 100 ? 1 : 0)} s`;
  return html("label", "time", `${seconds(computing)} computing, ${seconds(waiting)} waiting for the others`, bar);
}

function nodeRow(node, status, model) {
  const [stages, replicas] = [model?.stages ?? [], model?.replicas ?? []];
  const index = stages.findIndex(({ shares }) => shares.some((each) => each.node_id === node.id));
  const own = sharesOf(replicas.flatMap((replica) => replica.stages)).find((each) => each.node_id === node.id);
  const idle = node.computes ? "no layers" : "client";
  const role = own ? roleOf(own) : idle;
  const link = node.transport ? `${node.rtt_ms.toFixed(node.rtt_ms < 1 ? 2 : 1)} ms over ${node.transport}` : "";
  const facts = [
    own?.memory && `${size(own.memory)} used`,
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
    own && timeOf(own),
    node.problem && html("small", "error", node.problem),
  );
  return html("li", hue(stages, node.id), html("i", "", index >= 0 && String(index + 1)), body);
}

export function showRing(status, model) {
  const stages = model?.stages ?? [];
  const known = nodesOf(status);
  const staged = sharesOf(stages).map(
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
