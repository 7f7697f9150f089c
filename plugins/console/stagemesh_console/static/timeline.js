// When each stage computed each of the latest frames.

import { counted, fill, html, percent, write } from "./page.js";
import { hue } from "./ring.js";

const SHOWN = 48;
const PAUSE_SECONDS = 1;

const endOf = (frame) => frame.spans.at(-1).start + frame.spans.at(-1).seconds;

function kindOf(frame) {
  if (frame.wasted) return "wasted";
  if (frame.prompt) return "prompt";
  return frame.committed > 1 ? "drafted" : "plain";
}

// The latest burst of work, so that a pause does not squeeze it into a sliver.
function latest(frames) {
  const recent = frames.filter((frame) => frame.spans.length).slice(-SHOWN);
  const first = recent.findLastIndex(
    (frame, i) => !i || frame.spans[0].start - endOf(recent[i - 1]) > PAUSE_SECONDS,
  );
  return recent.slice(first);
}

function secondsOverlapping(spans) {
  const edges = spans.flatMap((span) => [[span.start, 1], [span.start + span.seconds, -1]]);
  let [busy, since, seconds] = [0, 0, 0];
  for (const [time, change] of edges.sort((a, b) => a[0] - b[0])) {
    if (busy > 1) seconds += time - since;
    [busy, since] = [busy + change, time];
  }
  return seconds;
}

export function showTimeline(model, frames, headed) {
  const spans = latest(frames).flatMap((frame) => frame.spans.map((span) => ({ ...span, frame })));
  const start = Math.min(...spans.map((span) => span.start));
  const seconds = Math.max(...spans.map((span) => span.start + span.seconds)) - start;
  const places = [...new Set(spans.map((span) => span.stage))].sort((a, b) => a - b);
  const together = percent(secondsOverlapping(spans), seconds);
  write("overlap", places.length > 1 ? `stages overlap ${together} of the time` : "");
  write("period", spans.length ? `${seconds.toFixed(2)} s` : "");

  const lanes = places.map((place) => {
    const own = spans.filter((span) => span.stage === place);
    const name = own.at(-1).node;
    const blocks = own.map((span) => {
      const block = html("span", kindOf(span.frame));
      block.style.left = `${(100 * (span.start - start)) / seconds}%`;
      block.style.width = `${(100 * span.seconds) / seconds}%`;
      block.title = `${counted(span.frame.tokens, "token")} in ${(1000 * span.seconds).toFixed(1)} ms`;
      return block;
    });
    const busy = percent(own.reduce((sum, span) => sum + span.seconds, 0), seconds);
    const stage = model.stages[place]?.node === name ? model.stages[place] : undefined;
    const others = stage?.nodes.length > 1 ? ` +${stage.nodes.length - 1}` : "";
    const label = html("p", hue(model.stages, stage?.node_id), html("b", "", name + others), html("small", "", `${busy} busy`));
    return html("div", "lane", label, html("div", "track", ...blocks));
  });
  const elsewhere = !headed && model?.head;
  const why = elsewhere ? `The console on ${model.head} shows them.` : "They appear with the first request.";
  fill("lanes", lanes.length ? lanes : [html("p", "quiet", why)]);
}
