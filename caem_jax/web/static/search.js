// The results of the search in the address. Without a search, the videos themselves.

import { $, api, clock, count, empty, go, hundredths, link, make, notice, on, publish, spanText, state, turns, withParameters } from "./common.js";

const PAGE = 12;
const MOST_RESULTS = 100;
const newTurn = turns();
let shown = { key: null, videos: null, limit: PAGE }; // What the list holds, and how many videos were indexed then.

export const resultLink = ({ video_id, start, end }) => link({ q: state.address.q, video: video_id, start, end });

export function isOpen({ video_id, start, end }) {
  const now = state.address;
  return now.video === video_id && (start == null || (Number(now.start) === start && Number(now.end) === end));
}

function card(item, at, ...details) {
  const missing = (event) => event.target.replaceWith(make("div", { class: "no-picture muted" }, "No picture"));
  const src = withParameters(`/api/videos/${item.video_id}/thumbnail`, { at: hundredths(at) });
  const caption = make("div", { class: "caption" },
    make("div", { class: "name", title: item.video, dir: "auto" }, item.video),
    make("div", { class: "row muted" }, ...details.map((text) => make("span", {}, text))),
    make("div", { class: "labelled", hidden: true }, "✓ Labelled"));
  const node = make("a", { class: "card", href: resultLink(item) }, make("img", { loading: "lazy", src, alt: "", error: missing }), caption);
  node.item = item;
  return make("li", {}, node);
}

function markCards() {
  const labels = (state.labels?.labels ?? []).filter((label) => label.query === state.address.q);
  for (const node of $("results").querySelectorAll(".card")) {
    const { video_id, start, end } = node.item;
    node.ariaCurrent = isOpen(node.item) ? "true" : null;
    node.querySelector(".labelled").hidden = !labels.some((l) => l.video_id === video_id && l.start < end && start < l.end);
  }
}

function show({ cards = [], summary = [], note = "", more = false, results = [] }) {
  const focused = document.activeElement.closest(".card")?.href;
  $("results").replaceChildren(...cards);
  $("results").ariaBusy = null;
  $("summary").replaceChildren(...summary);
  $("results-note").replaceChildren(note);
  $("more").hidden = !more;
  markCards();
  [...$("results").querySelectorAll(".card")].find((node) => node.href === focused)?.focus();
  publish("results", results);
}

async function listVideos() {
  const videos = await api("GET", "videos");
  const cards = videos.slice(0, 2 * shown.limit)
    .map(({ id, path, duration }) => card({ video_id: id, video: path }, duration / 2, clock(duration)));
  return { cards, more: videos.length > cards.length, summary: ["Search with a sentence, or open a video to label it."] };
}

async function search(q, { model, indexing }) {
  const found = await api("GET", withParameters("search", { q, top_k: Math.min(shown.limit, MOST_RESULTS) }));
  if (!found.length) return { note: empty("No moments were found", "The indexed videos may have been moved. Press Rescan.") };
  const results = found.map((result) => ({ ...result, start: hundredths(result.start), end: hundredths(result.end) }));
  return {
    results,
    cards: results.map((r) => card(r, r.peak, spanText(r), r.score.toFixed(2))),
    more: results.length === shown.limit,
    summary: [`${count(results.length, "moment")} from ${count(indexing.videos, "video")} · ${model.name}. `
      + "Scores only rank moments; they are not probabilities."],
  };
}

function nothingYet({ indexing, folder }) {
  if (indexing.state === "loading") return empty("Loading the encoder", "The first start downloads it, which can take some minutes.");
  if (["indexing", "elsewhere"].includes(indexing.state)) return empty("Indexing your videos", "Each one can be searched as soon as it is done.");
  return empty("No videos yet", `${folder} holds no video that can be read. Add some, and press Rescan.`);
}

async function refresh(force = false) {
  const { status, address: { q = "", view } } = state;
  if (!status || view === "labels" || view === "improve") return;
  const { videos } = status.indexing;
  const key = JSON.stringify([q, status.model.id, videos > 0 || status.indexing.state]);
  if (key === shown.key && !force) {
    if (videos === shown.videos) return;
    // Results must not move under the user's hand, so a newer search is only offered.
    if (q) return $("summary").querySelector("button") ?? $("summary").append(
      make("button", { class: "quiet", click: () => refresh(true) }, "The index has changed. Search again"));
  }
  const isNew = key !== shown.key;
  shown = { key, videos, limit: isNew ? PAGE : shown.limit };
  const isLatest = newTurn();
  if (!videos) return show({ note: nothingYet(status) });
  if (isNew) show({ cards: Array.from({ length: 4 }, () => make("li", { class: "skeleton" })), summary: [q ? "Searching…" : "Loading…"] });
  $("results").ariaBusy = "true";
  const content = await (q ? search(q, status) : listVideos()).catch((error) => ({ note: notice(error.message, "bad") }));
  if (isLatest()) show(content);
}

$("search-form").addEventListener("submit", (event) => {
  event.preventDefault();
  shown.key = null;
  go(link({ q: $("query").value.trim().replace(/\s+/g, " ") }));
});
$("more").addEventListener("click", () => {
  shown.limit += PAGE;
  refresh(true);
});
on("address", ({ q = "" }) => {
  $("query").value = q;
  markCards();
  refresh();
});
on("status", () => refresh());
on("labels", markCards);
