// The results of the search in the address. Without a search, the videos themselves.

import { asked, askedSentence, filters, isAsked, query } from "./asking.js";
import { api, clock, count, empty, html, hundredths, notice, overlap, spanText, withParameters } from "./common.js";
import { timelineButtons } from "./downloads.js";
import { draftKey, hasOtherTimes, opened } from "./form.js";
import { allLabels, allVideos, amend, fetched, fetchedVideos, link, set, state } from "./state.js";
import { transcription } from "./words.js";

const PAGE = 12;
const MOST_RESULTS = 100000;

const shown = () => Math.max(Math.trunc(state.address.n) || 0, PAGE);
const listAddress = ({ n, filter } = state.address) => ({ ...asked(), n, filter });
export const playerLink = (values) => link({ ...listAddress(), ...values });
export const resultLink = ({ video_id, video, start, end }) => playerLink({ video: video_id, start, end, path: start == null ? video : null });
export const isOpen = ({ video_id, start, end }) => state.address.video === video_id && (start == null || opened() === `${start}-${end}`);

function fetchedAnswer() {
  const { model, indexing } = state.status;
  if (!isAsked() || !indexing.videos) return {};
  const topK = Math.min(shown(), MOST_RESULTS);
  return fetched("answer", JSON.stringify([query(), filters(), model.id, state.address.but]), topK, async () => {
    const earlier = state.fetched.answer.value;
    const answer = await api("GET", withParameters("answer", { ...query(), ...filters(), top_k: topK }));
    const found = answer.results.map((result) => ({ ...result, start: hundredths(result.start), end: hundredths(result.end) }));
    // A longer list is ranked anew, but the cards on show keep their places.
    const kept = earlier?.results ?? [];
    const [id, start, end] = state.address.but?.split(",") ?? [];
    const isOther = (result) => result.video_id !== id || !overlap(result, { start: Number(start), end: Number(end) });
    const isNew = (result) => isOther(result) && !kept.some((old) => old.video_id === result.video_id && old.source === result.source && overlap(old, result));
    const hasMore = found.length === topK && topK < MOST_RESULTS;
    return { ...answer, ...earlier, results: [...kept, ...found.filter(isNew)], model, hasMore };
  });
}

export const results = () => fetchedAnswer().value?.results ?? [];

function searchAgain() {
  delete state.fetched.answer;
  set();
}

// A result keeps its place when its video is renamed, but not the old name.
export function pathOf({ video_id, video }) {
  const paths = allVideos().filter(({ id }) => id === video_id).map(({ path }) => path);
  return paths.includes(video) ? video : paths[0] ?? video;
}

const isOnlyClose = (result) => result.confident === false;

function card(item, at, details, isLabelled) {
  const src = withParameters(`/api/videos/${item.video_id}/thumbnail`, { at: hundredths(at) });
  const nameAt = item.video.lastIndexOf("/") + 1;
  const lost = `${src} ${state.status.indexing.version}`;
  return html`
    <li key=${`${item.video} ${item.start}`}>
      <a class="card ${isOnlyClose(item) ? "closest" : ""}" href=${resultLink(item)} aria-current=${isOpen(item) ? "true" : null}>
        ${state.lostPictures.has(lost)
          ? html`<div class="no-picture muted">No picture</div>`
          : html`<img loading="lazy" src=${src} alt="" onError=${() => set({ lostPictures: state.lostPictures.add(lost) })}/>`}
        <div class="caption">
          <div class="name path" title=${item.video}><span>${item.video.slice(0, nameAt)}</span><span dir="auto">${item.video.slice(nameAt)}</span></div>
          <div class="row muted">${details.map((text) => html`<span>${text}</span>`)}</div>
          ${item.source === "speech" && html`<q class="spoken" title=${item.text} dir="auto">${item.text}</q>`}
          ${item.unseen?.length > 0 && html`<div class="unseen remark" dir="auto">Unseen: ${item.unseen.join(", ")}</div>`}
          ${item.copies?.length > 0 && html`<div class="name muted" title=${item.copies.join("\n")} dir="auto">Also at ${item.copies.join(", ")}</div>`}
          ${hasOtherTimes(state.drafts[draftKey(item.video_id, `${item.start}-${item.end}`)]) && html`<div class="muted remark">Edited, and not saved</div>`}
          ${isLabelled && html`<div class="labelled">✓ Labelled</div>`}
        </div>
      </a>
    </li>`;
}

const skeletons = () => Array.from({ length: 4 }, () => html`<li class="skeleton"/>`);

function list({ verdict, summary, notes, cards, hasMore, loading }) {
  return html`
    ${verdict}
    <div id="summary" class="muted" role="status">${summary}</div>
    ${notes}
    <div class="scroller">
      <ol id="results" aria-busy=${loading ? "true" : null}>${cards}</ol>
      ${hasMore && html`<button class="more" onClick=${() => amend({ n: shown() + PAGE })}>Show more</button>`}
    </div>`;
}

function videoList() {
  const { value, error } = fetchedVideos();
  const { filter = "" } = state.address;
  const matching = allVideos().filter(({ path }) => path.normalize().toLowerCase().includes(filter.normalize().toLowerCase()));
  const visible = matching.slice(0, 2 * shown());
  return list({
    summary: html`
      <div class="row actions">
        <input type="search" aria-label="Filter the videos by name" placeholder="Filter by name" value=${filter}
          onInput=${(event) => amend({ filter: event.target.value, n: null })}/>
        <span>${count(matching.length, "video")}. Search with a sentence, or open a video to label it.</span>
      </div>`,
    notes: error && notice(error, "bad"),
    cards: value ? visible.map(({ id, path, duration }) => card({ video_id: id, video: path }, duration / 2, [clock(duration)])) : skeletons(),
    hasMore: matching.length > visible.length,
  });
}

function whyNone({ videos, notes }) {
  if (!videos) return "No video passes the filters. Widen them.";
  if (Object.values(filters()).some(Boolean)) return "Try another search, or widen the filters.";
  if (notes.length || state.address.in === "speech" || state.address.like) return "Try another search.";
  return "The indexed videos may have been moved. Press Rescan.";
}

function resultList() {
  const { value: answer, error, loading } = fetchedAnswer();
  if (error && !answer) return notice(error, "bad");
  if (!answer) return list({ summary: "Searching…", cards: skeletons(), loading });
  const labels = allLabels().filter(({ query }) => query === askedSentence());
  const isLabelled = (result) => labels.some((label) => label.video_id === result.video_id && overlap(label, result));
  // Results must not move under the user's hand, so a newer search is only offered.
  const isOld = !loading && answer.index_version !== state.status.indexing.version;
  const closest = answer.results.filter(isOnlyClose);
  const leading = answer.results.filter((result) => !isOnlyClose(result));
  const hasSources = state.status.indexing.with_text > 0 && !state.address.like;
  const cards = (some) => some.map((r) => card({ ...r, video: pathOf(r) }, r.peak, [spanText(r), `${hasSources ? `${r.source} ` : ""}${r.score.toFixed(2)}`], isLabelled(r)));
  const found = answer.results[0]?.confident == null
    ? count(leading.length, "moment")
    : count(leading.length, "matching moment") + (answer.hasMore && !closest.length ? " so far," : "");
  return list({
    verdict: !leading.length && closest.length > 0 && html`<h2 id="verdict">Nothing matches well</h2>`,
    summary: html`
      ${found}${state.address.like && ` like ${state.address.name ?? "the picture"}`} among ${count(answer.videos, "video")}${!state.address.like && ` · ${answer.model.name}`}.
      ${" "}Scores rank moments; they are not probabilities.
      ${isOld && html`<button class="quiet" onClick=${searchAgain}>The index has changed. Search again</button>`}
      ${leading.length > 0 && !state.address.video && timelineButtons(`${count(leading.length, "moment")} for an editor`, "timeline", { q: state.address.q, results: leading })}`,
    notes: [
      error && notice(error, "bad"),
      answer.notes.map((text) => notice(text)),
      !answer.results.length && empty("No moments were found", whyNone(answer)),
    ],
    cards: [
      ...cards(leading),
      closest.length > 0 && html`<li key="apart" class="apart muted">These are only the closest</li>`,
      ...cards(closest),
    ],
    hasMore: answer.hasMore,
    loading,
  });
}

function nothingYet({ indexing, folder }) {
  if (indexing.state === "loading") return empty("Loading the encoder", "The first start downloads it, which can take some minutes.");
  if (["indexing", "elsewhere"].includes(indexing.state)) return empty("Indexing your videos", "Each one can be searched after a quick first pass.");
  return empty("No videos yet", `${folder} holds no video that can be read. Add some, and press Rescan.`);
}

export function Found() {
  const content = !state.status.indexing.videos ? nothingYet(state.status) : isAsked() ? resultList() : videoList();
  return html`<section id="found" aria-label="Results" tabindex="-1">${!state.address.video && transcription()}${content}</section>`;
}
