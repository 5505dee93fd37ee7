// The player, and the form that turns its span into a label.

import { askedSentence, query, searchLike, searchWords } from "./asking.js";
import { $, api, clamp, clock, html, hundredths, spanText, withParameters } from "./common.js";
import { download } from "./downloads.js";
import { deleteLabel, draftKey, Form, formFor, hasOtherTimes, isAnotherMoment, opened, save, setDraft, type } from "./form.js";
import { isOpen, pathOf, playerLink, resultLink, results } from "./search.js";
import { allLabels, amend, fetched, fetchedLabels, go, set, state } from "./state.js";
import { frameAround, Timeline } from "./timeline.js";
import { Words } from "./words.js";

const SHORTEST_SPAN = 0.1;
const NEW_SPAN = 3;

const player = () => $("video");
let stopsAtTheEnd = false;
let begun = null; // the visit whose span has been played

// The form of what the address has open, with its span as `shown` if that lies in the video.
function current() {
  const { video: video_id, label } = state.address;
  const [start, end] = [state.address.start, state.address.end].map((text) => (text >= 0 ? Number(text) : null));
  const key = label ?? draftKey(video_id, opened());
  const isLabel = allLabels().some(({ id }) => id === key) || state.drafts[key]?.base;
  const form = formFor(key, { video_id, ...(start < end && { start, end }), ...(!isLabel && { query: askedSentence() }) });
  const shown = { start: Math.max(form.span.start, 0), end: Math.min(form.span.end, form.video?.duration) };
  return { ...form, shown: shown.start < shown.end ? shown : null };
}

function keepSpanInAddress() {
  const { shown } = current();
  if (shown) amend({ start: hundredths(shown.start), end: hundredths(shown.end), from: opened() });
}

function seek(seconds) {
  player().currentTime = clamp(seconds, 0, current().video.duration);
  follow();
}

function playSpan() {
  const { shown } = current();
  if (!shown) return;
  seek(shown.start);
  player().play().catch(() => {}); // After a reload, a browser may wait for a click before it plays.
}

// Play that begins inside the span stops at its end, unless that end is still to be marked.
function decideWhereToStop() {
  const { shown, draft: { marked = {} } } = current();
  const now = player()?.currentTime; // A player that has been closed may still send an event.
  stopsAtTheEnd = Boolean(shown) && now > shown.start - SHORTEST_SPAN && now < shown.end - 0.01 && (!marked.start || marked.end);
}

function follow() {
  const { shown, video } = current();
  if (!player() || !video) return;
  if (stopsAtTheEnd && shown && !player().seeking && player().currentTime >= shown.end) {
    stopsAtTheEnd = false;
    player().pause();
    player().currentTime = shown.end;
  }
  const playhead = player().currentTime;
  const hasLeft = state.frame && (playhead < state.frame.from - 0.1 || playhead > state.frame.to + 0.1);
  set({ playhead, frame: hasLeft ? frameAround(playhead, video.duration, shown) : state.frame });
}

function followEachFrame() {
  follow();
  if (player()?.paused === false) requestAnimationFrame(followEachFrame);
}

function moveEnd(side, seconds) {
  const form = current();
  const { start, end } = form.shown;
  const [low, high] = side === "start" ? [0, Math.max(end - SHORTEST_SPAN, 0)] : [start + SHORTEST_SPAN, form.video.duration];
  const time = clamp(seconds, low, high);
  type(form, { [side]: clock(time) });
  player().pause();
  seek(time);
}

// A mark beyond the span's other end takes that end along.
function mark(side) {
  const form = current();
  const { shown, video: { duration } } = form;
  const now = player().currentTime;
  const span = {};
  if (side === "start") {
    span.start = clamp(now, 0, duration - SHORTEST_SPAN);
    if (!(shown?.end > span.start)) span.end = Math.min(span.start + NEW_SPAN, duration);
  } else {
    span.end = clamp(now, SHORTEST_SPAN, duration);
    if (!(shown?.start < span.end)) span.start = Math.max(span.end - NEW_SPAN, 0);
  }
  stopsAtTheEnd = false;
  const texts = Object.fromEntries(Object.entries(span).map(([name, time]) => [name, clock(time)]));
  type(form, texts, { marked: { ...form.draft.marked, [side]: true } });
  keepSpanInAddress();
}

function newSpan() {
  const typed = { query: current().texts.query };
  amend({ label: null, start: null, end: null, from: "new" });
  setDraft(current().key, { typed });
  mark("start");
}

function saveCurrent(asNew = isAnotherMoment(current())) {
  const form = current();
  save(form, asNew);
  if (!state.drafts[form.key]?.refused) $("watch").focus({ preventScroll: true });
}

function backTo(result) {
  const { key, texts } = current();
  setDraft(key, { typed: { query: texts.query } });
  go(resultLink(result));
}

function clipPath({ video, shown, texts }) {
  const rank = results().findIndex(isOpen) + 1 || null;
  return withParameters(`videos/${video.id}/clip`, { ...shown, q: texts.query, rank });
}

// Of something said, it looks for its words. Without a span, it takes the second at the playhead.
function moreLikeThis() {
  const { video, shown } = current();
  const result = results().find(isOpen);
  if (result?.source === "speech") return searchWords(result.text.replace(/["“”„«»]/g, ""), [video.id, result.start, result.end].join());
  const { start, end } = shown ?? { start: state.playhead, end: state.playhead + 1 };
  searchLike([video.id, hundredths(start), hundredths(end)].join(), `${video.path} at ${clock(start)}`);
}

function step(by) {
  const next = results()[results().findIndex(isOpen) + by];
  if (next) go(resultLink(next));
}

function close() {
  const card = document.querySelector(".card[aria-current]");
  go(playerLink({}));
  (card ?? $("query")).focus();
}

function fetchedPlayback() {
  const id = state.address.video;
  if (state.status.indexing.state === "loading") return {};
  return fetched("playback", id, state.visit, async (isWanted) => {
    while (isWanted() && !(await api("POST", `videos/${encodeURIComponent(id.replaceAll("/", " "))}/playback`)).ready) set({ copying: id });
    return true;
  });
}

async function explainFailure() {
  const playback = fetchedPlayback();
  playback.error = await api("GET", `videos/${playback.subject}`).then(() => "This browser cannot play the video.", (error) => error.message);
  set();
}

let scrolled; // the visit whose card was brought into view

// What a new address does beyond drawing: it moves the view and the focus, and plays the span.
export function afterDrawing() {
  const card = document.querySelector(".card[aria-current]"); // The results may come before the video, or after it.
  if (card && scrolled !== state.visit) {
    scrolled = state.visit;
    card.scrollIntoView({ block: "nearest", inline: "center" });
  }
  if (begun === state.visit || !$("watch")) return;
  if (!(player()?.readyState > 0) || !current().video) return;
  begun = state.visit;
  const { shown, video } = current();
  $("watch").focus({ preventScroll: true });
  document.querySelector(".card[aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
  $("watch").scrollIntoView({ block: "nearest" });
  set({ frame: shown && frameAround((shown.start + shown.end) / 2, video.duration, shown), playhead: player().currentTime });
  playSpan();
}

function tools(form) {
  const { video, label, shown, changed } = form;
  const here = (item) => item.video_id === video.id;
  const resultMarks = results().filter(here).map((result) => ({
    ...result, href: resultLink(result),
    title: `${result.confident === false ? "Only close:" : "Result"} ${spanText(result)}, score ${result.score.toFixed(2)}`,
  }));
  const labelMarks = allLabels().filter(here).map(({ id, start, end, query: text }) => ({
    start, end, current: id === label?.id, title: `Label ${spanText({ start, end })}: ${text}`,
    href: playerLink({ video: video.id, start, end, label: id }),
  }));
  const asNew = isAnotherMoment(form);
  const edited = !label && hasOtherTimes(form.draft) && results().find(isOpen);
  return html`
    <${Timeline} video=${video} query=${label ? { q: label.query } : query()} hasLevel=${results()[0]?.confident != null}
      span=${shown} results=${resultMarks} labels=${labelMarks}
      seek=${seek} moveEnd=${moveEnd} onMoved=${keepSpanInAddress}/>
    <${Words} video=${video} matched=${results().find(isOpen)?.track} span=${shown} seek=${seek}/>
    <${Form} form=${form} onSubmit=${() => saveCurrent()} onTyped=${keepSpanInAddress}>
      <button class="primary">${asNew ? "Save label" : "Update label"}</button>
    <//>
    <div class="row actions">
      <button disabled=${!shown} onClick=${playSpan}>Play span</button>
      <button onClick=${newSpan}>New span</button>
      <button onClick=${moreLikeThis}>More like this</button>
      <button disabled=${!shown} onClick=${() => download(clipPath(form))}>${state.pending.has(clipPath(form)) ? "Cutting…" : "Download clip"}</button>
      ${edited && html`<button onClick=${() => backTo(edited)}>Back to ${spanText(edited)}</button>`}
      ${label && !asNew && html`<button onClick=${() => deleteLabel(label)}>Delete label</button>`}
      ${label && changed.length > 0 && html`
        <button onClick=${() => saveCurrent(!asNew)}>${asNew ? `Replace ${spanText(label)} instead` : "Save as another label"}</button>`}
    </div>
    <p class="keys">
      <span><kbd>Space</kbd> play</span> <span><kbd>←</kbd><kbd>→</kbd> seek</span> <span><kbd>R</kbd> replay</span>
      <span><kbd>I</kbd><kbd>O</kbd> mark start, end</span> <span><kbd>S</kbd> save</span>
      <span><kbd>M</kbd> new span</span> <span><kbd>N</kbd><kbd>P</kbd> next, previous</span> <span><kbd>/</kbd> search</span>
    </p>`;
}

export function Watch() {
  const form = current();
  const id = state.address.video;
  const { value: canPlay, error } = fetchedPlayback();
  const hasLabels = fetchedLabels().value || fetchedLabels().error;
  const isReady = canPlay && !error && hasLabels;
  const wait = state.copying === id ? "Making a copy that browsers can play. This happens once, and can take minutes for a long video." : "Loading…";
  const onPlay = () => {
    decideWhereToStop();
    followEachFrame();
  };
  return html`
    <section id="watch" class="panel" aria-label="Player" tabindex="-1">
      <div class="row">
        <h2 dir="auto">${pathOf(results().find(isOpen) ?? { video_id: id, video: state.address.path })}</h2>
        <button class="quiet" onClick=${close}>Close</button>
      </div>
      <div class="screen">
        ${isReady
          ? html`<video key=${id} id="video" controls playsinline src="/api/videos/${id}/media" onLoadedMetadata=${() => set()}
              onPlay=${onPlay} onSeeking=${decideWhereToStop} onTimeUpdate=${follow} onError=${explainFailure}/>`
          : html`<p id="screen-note" role="status">${error ?? wait}</p>`}
      </div>
      ${isReady && form.video && tools(form)}
    </section>`;
}

const PLAYER_KEYS = {
  " ": () => (player().paused ? player().play().catch(() => {}) : player().pause()),
  arrowleft: (event) => seek(player().currentTime - (event.shiftKey ? 0.1 : 1)),
  arrowright: (event) => seek(player().currentTime + (event.shiftKey ? 0.1 : 1)),
  r: playSpan,
  i: () => mark("start"),
  o: () => mark("end"),
  m: newSpan,
  s: () => saveCurrent(),
};
const LIST_KEYS = { n: () => step(1), p: () => step(-1), escape: close };

// A button that was clicked with the mouse would keep the focus, and Space would press it again.
addEventListener("click", ({ detail }) => detail && document.activeElement.matches("button") && $("watch")?.focus({ preventScroll: true }));

// It listens before the video element does, whose own keys would act a second time.
addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  if (!$("watch") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, select")) return key === "escape" && $("watch").focus();
  if (key === " " ? event.target.matches("button, summary") : key.startsWith("arrow") && event.target.matches(".handle")) return;
  const action = LIST_KEYS[key] ?? ($("timeline") && PLAYER_KEYS[key]);
  if (!action) return;
  event.preventDefault();
  event.stopPropagation();
  action(event);
}, true);
