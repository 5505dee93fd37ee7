// Draws the page from the state: the header, the view that the address names, and the latest message.

import { SearchBox } from "./asking.js";
import { $, api, count, html, notice } from "./common.js";
import { followLabels } from "./form.js";
import { Improve } from "./improve.js";
import { Labels } from "./labels.js";
import { Found } from "./search.js";
import { act, arrive, fetchedLabels, go, link, onChange, poll, set, situation, state, undo } from "./state.js";
import { render } from "./vendor/preact.module.js";
import { afterDrawing, Watch } from "./watch.js";
import { followWords } from "./words.js";

const VIEWS = new Map([["labels", Labels], ["improve", Improve]]);
let lastSearch = "/"; // The Search tab leads back to it, player and all.

function roughly(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function indexText({ state: phase, videos, seconds, files_done, files_total, seconds_left, first_pass, work }) {
  if (phase === "loading") return "Loading the encoder…";
  if (phase === "indexing" && !files_total) return "Looking for videos…";
  if (phase === "indexing") {
    const isLastStep = work === "picture" && !first_pass; // Each other step is followed by filling in, which is the longest.
    const left = seconds_left ? `, ${roughly(seconds_left)} left${isLastStep ? "" : " in this step"}` : "";
    const doing = { text: "Reading subtitles", sound: "Transcribing", closer: "All searchable. Looking closer at" }[work] ?? (first_pass ? "Indexing" : "All searchable. Filling in");
    return `${doing} ${Math.min(files_done + 1, files_total)} of ${files_total}${left}`;
  }
  const remark = { elsewhere: " · another process is indexing", failed: " · indexing failed" }[phase] ?? "";
  return (videos ? `${count(videos, "video")}, ${roughly(seconds)}` : "No videos") + remark;
}

function indexing({ indexing: now, folder }) {
  const busy = ["loading", "indexing"].includes(now.state);
  return html`
    <span title=${now.current ?? folder}>${indexText(now)}</span>
    ${busy
      ? html`<progress aria-label="Indexing" key=${now.fraction == null} value=${now.fraction ?? undefined}/>`
      : html`<button class="quiet" onClick=${() => act("rescan", () => api("POST", "index"))}>Rescan</button>`}`;
}

function header(View) {
  const { labels = [], notices = [] } = (state.status && fetchedLabels().value) ?? {};
  const tab = (href, view, ...content) => html`<a href=${href} aria-current=${View === view ? "page" : null}>${content}</a>`;
  const badge = (labels.length > 0 || notices.length > 0) && html`
    <span class="count ${notices.length ? "noted" : ""}" title=${notices.map(({ text }) => text).join("\n")}>${labels.length}</span>`;
  return html`
    <header>
      <a class="brand" href="/"><img src="/static/icon.svg" alt="" width="26" height="26"/>caem</a>
      <nav aria-label="Pages">
        ${tab(lastSearch, Search, "Search")}${tab("/?view=labels", Labels, "Labels ", badge)}${tab("/?view=improve", Improve, "Improve")}
      </nav>
      <div class="indexing" tabindex="-1">${state.offline ? "Not connected" : state.status ? indexing(state.status) : "Connecting…"}</div>
    </header>`;
}

function warnings() {
  const { warnings: texts = [], indexing: { state: phase, problems = [] } = {} } = state.status ?? {};
  const all = phase === "failed" ? [...texts, ...problems] : texts;
  return html`
    <div role="alert">${state.offline ? notice(state.offline, "bad") : all.map((text) => notice(text))}</div>
    ${phase !== "failed" && problems.length > 0 && html`
      <details class="notice">
        <summary>${count(problems.length, "file")} could not be read</summary>
        <ul>${problems.map((text) => html`<li>${text}</li>`)}</ul>
      </details>`}`;
}

function toast({ text, bad, undo: change }) {
  return html`
    <div class=${bad ? "bad" : ""}>
      <span>${text}</span>
      ${change && html`<button class="quiet" onClick=${() => undo(change)}>Undo</button>`}
      ${bad && html`<button class="quiet" onClick=${() => set({ message: null })}>Dismiss</button>`}
    </div>`;
}

function Search() {
  const { video } = state.address;
  return html`
    <${SearchBox}/>
    ${state.status && html`<div id="stage" class=${video ? "watching" : ""}>${video && html`<${Watch}/>`}<${Found}/></div>`}`;
}

// When the focused element goes, the focus moves to the row that takes its row's place, or else to what held it.
function keepingFocus(change) {
  const heirs = [];
  for (let node = document.activeElement; node; node = node.parentElement) {
    heirs.push(node, ...(node.matches("li") ? [node.nextElementSibling, node.previousElementSibling] : []));
  }
  change();
  if (heirs[0] !== document.activeElement) heirs.find((node) => node?.isConnected && (node === heirs[0] || node.hasAttribute("tabindex")))?.focus({ preventScroll: true });
}

let isDrawing = false;
function draw() {
  if (isDrawing) return;
  isDrawing = true;
  try {
    if (state.status) followLabels();
    if (state.message?.bad && state.message.situation !== situation()) state.message = null;
    const View = VIEWS.get(state.address.view) ?? Search;
    if (View === Search) lastSearch = link(state.address);
    document.title = [View === Search ? state.address.q : View.name, "caem"].filter(Boolean).join(" – ");
    keepingFocus(() => render(html`
      ${header(View)}
      <main tabindex="-1">${warnings()}${(state.status || View === Search) && html`<${View}/>`}</main>
      <div id="toast" role="status">${state.message && toast(state.message)}</div>`, $("page")));
  } finally {
    isDrawing = false;
  }
  afterDrawing();
  followWords();
}

onChange(draw);
addEventListener("popstate", () => {
  delete state.typed.query;
  arrive();
});
document.addEventListener("visibilitychange", poll);
addEventListener("click", (event) => {
  // The second click of a double click would land on whatever has taken the button's place.
  if (event.detail > 1 && event.target.closest("button, .list a")) {
    event.preventDefault();
    event.stopPropagation();
    return;
  }
  const target = event.target.closest("a[href^='/']");
  if (!target || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(target.getAttribute("href"));
}, true);
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  if (!$("query")) go(lastSearch);
  $("query").focus();
  $("query").select();
});

draw();
if (!location.search) $("query").focus();
poll();
