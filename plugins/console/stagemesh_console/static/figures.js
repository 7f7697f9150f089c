// The four tiles: speed, acceptance, requests and the prefix cache. They cover every replica.

import { byId, counted, percent, write } from "./page.js";

const POINTS = 60;

let followed;
let history = [];

const sum = (values) => values.reduce((total, value) => total + value, 0);
const rounded = (speed) => speed.toFixed(speed < 100 ? 1 : 0);

// The head times each answer, so every node shows the same figure.
function speedOf(replicas) {
  const speeds = replicas.flatMap((replica) => replica.speeds);
  const all = sum(speeds);
  if (speeds.length > 1) return [all, `${speeds.length} answers together, ${rounded(all / speeds.length)} each`];
  if (all) return [all, "the answer under way"];
  const last = replicas.find((replica) => replica.latest_speed);
  const where = last && replicas.length > 1 ? ` on ${last.head}` : "";
  return last ? [last.latest_speed, `the latest answer${where}`] : [0, "no answer yet"];
}

function drawHistory(id, speed) {
  history = [...(id === followed ? history.slice(-POINTS) : []), speed];
  followed = id;
  const top = Math.max(...history, 1);
  const left = 120 - 2 * (history.length - 1);
  const line = history.map((value, i) => `L${left + 2 * i},${29 - (27 * value) / top}`);
  byId("spark").setAttribute("d", `M-2,40V29H${left}${line.join("")}h2V40`);
}

export function showFigures(model) {
  const replicas = model?.replicas ?? [];
  const total = (name) => sum(replicas.map((replica) => replica[name] ?? replica.counters?.[name] ?? 0));
  const [speed, meaning] = speedOf(replicas);
  write("speed", speed ? rounded(speed) : "–");
  write("pace", meaning);
  drawHistory(model?.id, sum(replicas.flatMap((replica) => replica.speeds)));

  const [drafted, prompted] = [total("drafted_tokens"), total("prompt_tokens")];
  write("acceptance", percent(total("accepted_tokens"), drafted));
  const strategy = model?.speculative_strategy ?? "disabled";
  const off = model?.state === "ready" ? model.speculative_reason || "drafts are off" : "";
  write("drafts", strategy === "disabled" ? off : `of ${counted(drafted, "token")}, by ${strategy}`);

  write("active", String(total("active_requests")));
  write("queue", `${total("queued_requests")} queued, ${total("requests").toLocaleString("en")} in all`);
  write("cached", percent(total("cached_tokens"), prompted));
  write("prompts", `of ${counted(prompted, "prompt token")}`);
}
