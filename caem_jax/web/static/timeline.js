// The strip under the player: the score curve, the span with its handles, and lanes of results and labels.

import { $, api, clamp, clock, make, turns, withParameters } from "./common.js";

const SHORTEST_VIEW = 90; // seconds
const newTurn = turns();
let view = { from: 0, to: 1 };
let scene = null; // the video, the sentence, the span, and whether the whole video is shown

const share = (seconds) => clamp((seconds - view.from) / (view.to - view.from), 0, 1);

function place(node, { start, end }) {
  node.hidden = end < view.from || start > view.to;
  node.style.left = `${100 * share(start)}%`;
  node.style.width = `${100 * (share(end) - share(start))}%`;
  return node;
}

function timeAt(x) {
  const box = $("track").getBoundingClientRect();
  return view.from + clamp((x - box.left) / box.width, 0, 1) * (view.to - view.from);
}

async function drawCurve() {
  const [isLatest, { video, q }, { from, to }] = [newTurn(), scene, view];
  $("curve").removeAttribute("d");
  if (!q) return;
  const path = withParameters(`videos/${video.id}/curve`, { q, start: from, end: to });
  const { times, scores } = await api("GET", path).catch(() => ({ times: [] })); // The results show the error.
  if (!isLatest() || !times.length) return;
  const [low, high] = [Math.min(...scores), Math.max(...scores)];
  const heights = scores.map((score) => 92 - (80 * (score - low)) / Math.max(high - low, 0.02));
  const points = times.map((time, n) => `${1000 * share(time)},${heights[n]}`);
  $("curve").setAttribute("d", `M-9,110 V${heights[0]} L${points.join(" ")} H1009 V110 Z`);
}

// A short span in a long video could not be dragged, so the view closes in on it.
function frame(centre) {
  const { video: { duration }, span, whole } = scene;
  const close = Math.max(SHORTEST_VIEW, span ? 4 * (span.end - span.start) : 0);
  const canZoom = duration > 2 * close;
  const width = canZoom && !whole ? close : duration;
  const from = clamp(centre - width / 2, 0, duration - width);
  view = { from, to: from + width };
  $("zoom").hidden = !canZoom;
  $("zoom").textContent = whole ? "Zoom in" : "Whole video";
  $("axis-start").textContent = clock(view.from);
  $("axis-end").textContent = clock(view.to);
  drawSpan(span);
  for (const node of $("timeline").querySelectorAll(".lane a")) place(node, node.span);
  drawCurve();
}

export function showTimeline(video, q, span) {
  scene = { video, q, span, whole: !span };
  frame(span ? (span.start + span.end) / 2 : 0);
}

export function drawSpan(span) {
  scene.span = span;
  $("span").hidden = !span;
  if (!span) return;
  place($("span"), span);
  for (const side of ["start", "end"]) {
    const values = { ariaValueMin: 0, ariaValueMax: scene.video.duration, ariaValueNow: span[side], ariaValueText: clock(span[side]) };
    Object.assign($(`handle-${side}`), values);
  }
}

export function drawPlayhead(seconds, follow) {
  if (follow && (seconds < view.from || seconds > view.to) && seconds < scene.video.duration) frame(seconds);
  $("playhead").style.left = `${100 * share(seconds)}%`;
}

export function drawLane(id, marks) {
  $(id).replaceChildren(...marks.map(({ span, href, title }) =>
    place(Object.assign(make("a", { href, title, "aria-label": title }), { span }), span)));
}

export function listenToTimeline({ seek, moveEnd, now }) {
  $("zoom").addEventListener("click", () => {
    scene.whole = !scene.whole;
    frame(now());
    drawPlayhead(now());
  });
  $("track").addEventListener("pointerdown", (down) => {
    if (down.button) return;
    const side = { "handle-start": "start", "handle-end": "end" }[down.target.id];
    // A handle lies beside its end of the span, and must not jump when it is gripped.
    const box = $("span").getBoundingClientRect();
    const grip = side ? down.clientX - (side === "start" ? box.left : box.right) : 0;
    const move = (event) => (side ? moveEnd(side, timeAt(event.clientX - grip)) : seek(timeAt(event.clientX)));
    $("track").setPointerCapture(down.pointerId);
    $("track").addEventListener("pointermove", move);
    $("track").addEventListener("lostpointercapture", () => $("track").removeEventListener("pointermove", move), { once: true });
    if (!side) move(down);
  });
  for (const side of ["start", "end"]) {
    $(`handle-${side}`).addEventListener("keydown", (event) => {
      const direction = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1 }[event.key];
      if (!direction || event.altKey) return;
      event.preventDefault();
      moveEnd(side, scene.span[side] + direction * (event.shiftKey ? 1 : 0.1));
    });
  }
}
