// The four tiles: speed, acceptance, requests and the prefix cache.

import { byId, counted, percent, write } from "./page.js";

const POINTS = 60;
const SMOOTHING = 4;
const PAUSE_SECONDS = 1;

let followed;
let history = [];

// The pace of the latest answer, which stays on show once that has ended.
function latestSpeed(frames) {
  const ends = frames
    .filter((frame) => frame.committed && frame.spans.length)
    .map(({ spans, committed, prompt }) => ({
      start: spans[0].start,
      end: spans.at(-1).start + spans.at(-1).seconds,
      tokens: prompt ? 0 : committed,
    }));
  const from = ends.findLastIndex(
    (frame, i) => !i || !frame.tokens || frame.start - ends[i - 1].end > PAUSE_SECONDS,
  );
  const tokens = ends.slice(from + 1).reduce((sum, frame) => sum + frame.tokens, 0);
  return tokens && tokens / (ends.at(-1).end - ends[from].end);
}

function rates(now, model) {
  const tokens = model?.counters?.generated_tokens ?? 0;
  const key = JSON.stringify([model?.id, model?.head]);
  if (key !== followed || tokens < history.at(-1).tokens) history = [];
  followed = key;
  history = [...history.slice(-POINTS), { now, tokens }];
  return history.map((point, i) => {
    const before = history[Math.max(i - SMOOTHING, 0)];
    return (point.tokens - before.tokens) / (point.now - before.now) || 0;
  });
}

export function showFigures(now, model, frames) {
  const speeds = rates(now, model);
  const speed = latestSpeed(frames) || speeds.at(-1);
  write("speed", speed ? speed.toFixed(speed < 100 ? 1 : 0) : "–");
  const top = Math.max(...speeds, 1);
  const left = 120 - 2 * (speeds.length - 1);
  const line = speeds.map((value, i) => `L${left + 2 * i},${29 - (27 * value) / top}`);
  byId("spark").setAttribute("d", `M-2,40V29H${left}${line.join("")}h2V40`);

  const totals = model?.counters ?? {};
  const { drafted_tokens: drafted = 0, prompt_tokens: prompted = 0, requests = 0 } = totals;
  write("acceptance", percent(totals.accepted_tokens, drafted));
  const strategy = model?.speculative_strategy ?? "disabled";
  const off = model?.state === "ready" ? model.speculative_reason || "drafts are off" : "";
  write("drafts", strategy === "disabled" ? off : `of ${counted(drafted, "token")}, by ${strategy}`);
  write("active", String(model?.active_requests ?? 0));
  write("queue", `${model?.queued_requests ?? 0} queued, ${requests.toLocaleString("en")} in all`);
  write("cached", percent(totals.cached_tokens, prompted));
  write("prompts", `of ${counted(prompted, "prompt token")}`);
}
