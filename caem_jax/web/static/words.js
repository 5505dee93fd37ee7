// What is said in the open video, under its player, and the offer to transcribe videos that have no text.

import { $, api, clock, count, html, notice, overlap, withParameters } from "./common.js";
import { act, fetched, setTyped, state } from "./state.js";

let drawn = {};
let followed = null; // the cue that was last brought into view

// It shows the track that `matched`, until another is chosen.
export function Words({ video, matched, span, seek }) {
  const { with_text, version } = state.status.indexing;
  if (!with_text) return null;
  const choice = `track ${video.id} ${matched}`;
  const track = state.typed[choice] ?? matched;
  const path = withParameters(`videos/${video.id}/words`, { track });
  const { value: cues = [] } = fetched("words", path, version, () => api("GET", path));
  const { value: tracks = [] } = fetched("tracks", video.id, version, () => api("GET", `videos/${video.id}/tracks`));
  const chooser = tracks.length > 1 && html`
    <select id="subtitles" aria-label="Subtitles" value=${track ?? tracks[0]} onChange=${({ target }) => setTyped(choice, target.value)}>
      ${tracks.map((name) => html`<option value=${name}>${name}</option>`)}
    </select>`;
  return [chooser, lines(cues, `${path} ${version}`, span, seek)];
}

function lines(cues, source, span, seek) {
  if (!cues.length) return null;
  const now = cues.findLastIndex(({ start }) => start <= state.playhead + 0.01);
  // The page is drawn for every frame that plays, and a long talk has thousands of cues.
  const subject = JSON.stringify([source, cues.length, now, span]);
  if (drawn.subject !== subject) {
    const line = (cue, n) => html`
      <button class=${span && overlap(cue, span) ? "said" : null} aria-current=${n === now ? "true" : null} onClick=${() => seek(cue.start)}>
        <time>${clock(cue.start).replace(/\.\d+$/, "")}</time><span dir="auto">${cue.text}</span>
      </button>`;
    drawn = { subject, view: html`<div id="words" role="group" aria-label="What is said">${cues.map(line)}</div>` };
  }
  return drawn.view;
}

export function followWords() {
  const current = $("words")?.querySelector("[aria-current]");
  if (current && current !== followed) $("words").scrollTop = current.offsetTop - current.offsetHeight;
  followed = current;
}

export function transcription() {
  const { untranscribed, transcribing, transcription_error: error, wordless } = state.status.indexing;
  const button = (method, title) => html`<button class="quiet" onClick=${() => act("transcribe", async () => void await api(method, "transcription"))}>${title}</button>`;
  const offer = transcribing
    ? html`Transcribing ${count(untranscribed, "video")}. Each can be searched as soon as it is done. ${button("DELETE", "Stop")}`
    : html`${error ?? `${count(untranscribed, "video")} with sound and no subtitles, so what is said there is not searched.`} ${button("POST", "Transcribe")}`;
  return html`
    ${(untranscribed > 0 || error) && notice(offer, error ? "bad" : "")}
    ${wordless.length > 0 && html`
      <details class="notice">
        <summary>No words were heard in ${count(wordless.length, "video")}</summary>
        <ul>${wordless.map((path) => html`<li>${path}</li>`)}</ul>
      </details>`}`;
}
