// The player, and the form that turns its span into a label.

import { $, api, clamp, go, hundredths, link, make, on, request, spanText, state, toast, turns, withParameters } from "./common.js";
import { deleteLabel, labelLink, saveLabel } from "./labels.js";
import { isOpen, resultLink } from "./search.js";
import { drawLane, drawPlayhead, drawSpan, listenToTimeline, showTimeline } from "./timeline.js";

const SHORTEST_SPAN = 0.1;
const NEW_SPAN = 3;
const player = $("video");
const newTurn = turns();
let video = null; // the one that is loaded
let span = null;
let editing = null; // the id of the label that Save changes
let stopAt = null;
let saving = false;
let waiting = false; // for the encoder, before the address can be opened

function say(text) {
  $("screen-note").hidden = !text;
  $("screen-note").textContent = text;
}

function setSpan(value) {
  span = value && { start: hundredths(value.start), end: hundredths(value.end) };
  $("start").value = span?.start ?? "";
  $("end").value = span?.end ?? "";
  $("replay").disabled = $("download").disabled = !span;
  drawSpan(span);
}

function setEditing(id) {
  editing = id;
  $("save").textContent = id ? "Update label" : "Save label";
  $("delete").hidden = !id;
}

function seek(seconds) {
  player.currentTime = clamp(seconds, 0, video.duration);
  drawPlayhead(player.currentTime, true);
}

function playSpan() {
  if (!span) return;
  seek(span.start);
  stopAt = span.end;
  player.play().catch(() => {}); // After a reload, a browser may wait for a click before it plays.
}

function moveEnd(side, seconds) {
  const [low, high] = side === "start" ? [0, span.end - SHORTEST_SPAN] : [span.start + SHORTEST_SPAN, video.duration];
  setSpan({ ...span, [side]: clamp(clamp(seconds, low, high), 0, video.duration) });
  stopAt = null;
  player.pause();
  player.currentTime = span[side];
}

// A mark beyond the span's other end takes that end along.
function mark(side, seconds = player.currentTime) {
  stopAt = null;
  if (side === "start") {
    const start = clamp(seconds, 0, video.duration - SHORTEST_SPAN);
    setSpan({ start, end: span?.end > start ? span.end : Math.min(start + NEW_SPAN, video.duration) });
  } else {
    const end = clamp(seconds, SHORTEST_SPAN, video.duration);
    setSpan({ start: span?.start < end ? span.start : Math.max(end - NEW_SPAN, 0), end });
  }
}

function newSpan() {
  setEditing(null);
  setSpan(null);
  mark("start");
}

function drawLanes() {
  if (!video) return;
  const here = (item) => item.video_id === video.id;
  drawLane("lane-results", state.results.filter(here).map((result) => (
    { span: result, href: resultLink(result), title: `Result ${spanText(result)}, score ${result.score.toFixed(2)}` })));
  drawLane("lane-labels", (state.labels?.labels ?? []).filter(here).map((label) => (
    { span: label, href: labelLink(label, state.address.q), title: `Label ${spanText(label)}: ${label.query}` })));
}

function unload() {
  video = null;
  player.removeAttribute("src");
  player.load();
  $("tools").hidden = true;
}

async function load(id, isLatest) {
  unload();
  $("video-name").textContent = "";
  say("Loading…");
  const found = await api("GET", `videos/${encodeURIComponent(id)}`);
  if (isLatest()) $("video-name").textContent = found.path;
  while (isLatest() && !(await api("POST", `videos/${found.id}/playback`)).ready) {
    if (isLatest()) say("Making a copy that browsers can play. This happens once, and can take minutes for a long video.");
  }
  if (!isLatest()) return;
  player.src = `/api/videos/${found.id}/media`;
  await new Promise((resolve) => (player.onloadedmetadata = player.onerror = resolve));
  if (player.error) throw new Error("This browser cannot play the video.");
  if (!isLatest()) return;
  video = found;
  $("tools").hidden = false;
  say("");
}

async function open(now) {
  const isLatest = newTurn();
  const wanted = Boolean(now.video) && !now.view;
  $("watch").hidden = !wanted;
  $("stage").classList.toggle("watching", wanted);
  waiting = wanted && (!state.labels || state.status.indexing.state === "loading");
  if (!wanted || waiting) return unload(), say("Loading…");
  $("watch").focus({ preventScroll: true });
  $("watch").scrollIntoView({ block: "nearest" });
  try {
    if (video?.id !== now.video) await load(now.video, isLatest);
  } catch (error) {
    if (isLatest()) say(error.message);
    return;
  }
  if (!isLatest()) return;
  const label = state.labels.labels.find(({ id }) => id === now.label);
  const asked = { start: Math.max(Number(now.start), 0), end: Math.min(Number(now.end), video.duration) };
  const first = asked.start < asked.end ? asked : null;
  $("sentence").value = label?.query ?? now.q ?? "";
  showTimeline(video, $("sentence").value, first);
  setEditing(label?.id);
  setSpan(first);
  drawLanes();
  drawPlayhead(first?.start ?? 0);
  playSpan();
}

async function save(event) {
  event.preventDefault();
  if (saving) return;
  saving = true;
  const [from, values] = [state.address, { ...span, query: $("sentence").value }];
  const label = await saveLabel(editing, editing ? values : { ...values, video_id: video.id });
  saving = false;
  if (state.address !== from) return;
  if (!label) return state.labels.labels.some(({ id }) => id === editing) || setEditing(null);
  if (editing) {
    setEditing(label.id);
    history.replaceState(null, "", labelLink(label, from.q));
  }
  $("watch").focus({ preventScroll: true });
}

async function download() {
  Object.assign($("download"), { disabled: true, textContent: "Cutting…" });
  try {
    const response = await request("GET", withParameters(`videos/${video.id}/clip`, { ...span, q: $("sentence").value }));
    const name = decodeURIComponent(response.headers.get("Content-Disposition").match(/(?:="|'')([^"]+)/)[1]);
    const href = URL.createObjectURL(await response.blob());
    make("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
  } catch (error) {
    toast(error.message, { bad: true });
  }
  Object.assign($("download"), { disabled: !span, textContent: "Download clip" });
}

function step(by) {
  const next = state.results[state.results.findIndex(isOpen) + by];
  if (next) go(resultLink(next));
}

function close() {
  const card = $("results").querySelector("[aria-current]");
  go(link({ q: state.address.q }));
  (card ?? $("query")).focus();
}

function follow() {
  if (!video) return;
  if (stopAt !== null && !player.seeking && player.currentTime >= stopAt) {
    player.pause();
    [player.currentTime, stopAt] = [stopAt, null];
  }
  drawPlayhead(player.currentTime, !player.paused);
}

function eachFrame() {
  follow();
  if (!player.paused) requestAnimationFrame(eachFrame);
}

player.addEventListener("play", eachFrame);
player.addEventListener("timeupdate", follow); // A hidden tab draws no frames.
player.addEventListener("seeking", () => {
  if (span && (player.currentTime < span.start - SHORTEST_SPAN || player.currentTime > span.end)) stopAt = null;
});
player.addEventListener("error", async () => {
  const failed = video;
  if (!failed) return;
  const reason = await api("GET", `videos/${failed.id}`).then(() => "This browser cannot play the video.", (error) => error.message);
  if (video === failed) unload(), say(reason);
});

const PLAYER_KEYS = {
  " ": () => (player.paused ? player.play().catch(() => {}) : player.pause()),
  arrowleft: (event) => seek(player.currentTime - (event.shiftKey ? 0.1 : 1)),
  arrowright: (event) => seek(player.currentTime + (event.shiftKey ? 0.1 : 1)),
  r: playSpan,
  i: () => mark("start"),
  o: () => mark("end"),
  m: newSpan,
  s: () => $("label-form").requestSubmit(),
};
const LIST_KEYS = { n: () => step(1), p: () => step(-1), escape: close };

// It listens before the video element does, whose own keys would act a second time.
addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  if ($("watch").hidden || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input")) return key === "escape" && $("watch").focus();
  if (key === " " ? event.target.matches("button, summary") : key.startsWith("arrow") && event.target.matches(".handle")) return;
  const action = LIST_KEYS[key] ?? (video && PLAYER_KEYS[key]);
  if (!action) return;
  event.preventDefault();
  event.stopPropagation();
  action(event);
}, true);

listenToTimeline({ seek, moveEnd, now: () => player.currentTime });
for (const side of ["start", "end"]) {
  $(side).addEventListener("change", () => (Number.isFinite($(side).valueAsNumber) ? mark(side, $(side).valueAsNumber) : setSpan(span)));
}
$("label-form").addEventListener("submit", save);
$("replay").addEventListener("click", playSpan);
$("new-span").addEventListener("click", newSpan);
$("download").addEventListener("click", download);
$("close").addEventListener("click", close);
$("delete").addEventListener("click", async () => (await deleteLabel(editing)) && (setEditing(null), $("watch").focus()));
on("address", open);
on("results", drawLanes);
on("labels", () => (waiting ? open(state.address) : drawLanes()));
