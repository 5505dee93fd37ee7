// The strip under the player: the score curve, the span with its handles, and lanes of results and labels.

import { $, api, clamp, clock, html, withParameters } from "./common.js";
import { fetched, set, state } from "./state.js";

const SHORTEST_FRAME = 90; // seconds
const LANE_HEIGHT = 14; // pixels
const NARROWEST_MARK = 0.02; // of the strip

// A short span in a long video could not be dragged, so the view closes in on it. Null stands for the whole video.
export function frameAround(centre, duration, span) {
  const width = Math.max(SHORTEST_FRAME, span ? 4 * (span.end - span.start) : 0);
  const from = clamp(centre - width / 2, 0, duration - width);
  return duration > 2 * width ? { from, to: from + width } : null;
}

function curvePath(video, query, { from, to }, share) {
  if (!query.q && !query.like) return null;
  const path = withParameters(`videos/${video.id}/curve`, { ...query, start: from, end: to });
  const { times = [], scores } = fetched("curve", path, "", () => api("GET", path)).value ?? {}; // The results show an error.
  if (!times.length) return null;
  const heights = scores.map((score) => 100 * (1 - score)); // One scale for every video and sentence.
  const points = times.map((time, n) => `${1000 * share(time)},${heights[n]}`);
  return `M-9,110 V${heights[0]} L${points.join(" ")} H1009 V110 Z`;
}

// Marks that overlap go on lines of their own.
function lane(id, marks, share) {
  const lineEnds = [];
  const links = marks.toSorted((a, b) => a.start - b.start).map(({ start, end, href, title, current, confident }) => {
    let line = lineEnds.findIndex((taken) => taken <= share(start));
    if (line < 0) line = lineEnds.length;
    lineEnds[line] = Math.max(share(end), share(start) + NARROWEST_MARK);
    const style = { ...placed({ start, end }, share), top: `${line * LANE_HEIGHT}px` };
    return html`<a href=${href} class=${confident === false ? "closest" : null} title=${title} aria-label=${title} aria-current=${current ? "true" : null} style=${style}/>`;
  });
  return html`<div id=${id} class="lane" style=${{ height: `${Math.max(lineEnds.length, 1) * LANE_HEIGHT}px` }}>${links}</div>`;
}

const placed = ({ start, end }, share) => ({ left: `${100 * share(start)}%`, width: `${100 * (share(end) - share(start))}%` });

export function Timeline({ video, query, hasLevel, span, results, labels, seek, moveEnd, onMoved }) {
  const frame = state.frame ?? { from: 0, to: video.duration };
  const share = (seconds) => clamp((seconds - frame.from) / (frame.to - frame.from), 0, 1);
  const isInFrame = ({ start, end }) => end > frame.from && start < frame.to;

  function drag(down) {
    if (down.button) return;
    const { side } = down.target.dataset;
    // A handle lies beside its end of the span, and must not jump when it is gripped.
    const grip = side ? down.clientX - $("span").getBoundingClientRect()[side === "start" ? "left" : "right"] : 0;
    const track = $("track");
    const move = (event) => {
      const box = track.getBoundingClientRect();
      const seconds = frame.from + clamp((event.clientX - grip - box.left) / box.width, 0, 1) * (frame.to - frame.from);
      if (side) moveEnd(side, seconds);
      else seek(seconds);
    };
    track.setPointerCapture(down.pointerId);
    track.onpointermove = move;
    track.addEventListener("lostpointercapture", () => {
      track.onpointermove = null;
      onMoved();
    }, { once: true });
    if (!side) move(down);
  }

  function handle(side, title) {
    const nudge = (event) => {
      const direction = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1 }[event.key];
      if (!direction || event.altKey) return;
      event.preventDefault();
      moveEnd(side, span[side] + direction * (event.shiftKey ? 1 : 0.1));
      onMoved();
    };
    return html`
      <div id="handle-${side}" class="handle" data-side=${side} role="slider" tabindex="0" aria-label="${title} of the span" onKeyDown=${nudge}
        aria-valuemin="0" aria-valuemax=${video.duration} aria-valuenow=${span[side]} aria-valuetext=${clock(span[side])}/>`;
  }

  const closer = frameAround(state.playhead, video.duration, span);
  return html`
    <div id="timeline">
      <div id="track" onPointerDown=${drag}>
        <svg viewBox="0 0 1000 100" preserveAspectRatio="none" role="img" aria-label="Score over time">
          <path id="curve" d=${curvePath(video, query, frame, share)}/>
          ${hasLevel && html`<path id="level" d="M0,50 H1000"/>`}
        </svg>
        ${span && isInFrame(span) && html`<div id="span" style=${placed(span, share)}>${handle("start", "Start")}${handle("end", "End")}</div>`}
        <div id="playhead" style=${{ left: `${100 * share(state.playhead)}%` }}/>
      </div>
      ${lane("lane-results", results.filter(isInFrame), share)}
      ${lane("lane-labels", labels.filter(isInFrame), share)}
      <div class="row axis">
        <span>${clock(frame.from)}</span>
        <span class="legend">
          <i class="of-score"/>Score ${hasLevel && html`<i class="of-level"/>Match level `}<i class="of-result"/>Results <i class="of-label"/>Labels
          ${(state.frame || closer) && html`
            <button class="quiet" onClick=${() => set({ frame: state.frame ? null : closer })}>${state.frame ? "Whole video" : "Zoom in"}</button>`}
        </span>
        <span>${clock(frame.to)}</span>
      </div>
    </div>`;
}
