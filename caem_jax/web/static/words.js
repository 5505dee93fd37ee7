// What is said in the open video, under its player, and the offer to transcribe videos that have no text.

import { $, api, clock, count, html, notice, overlap } from "./common.js";
import { act, fetched, state } from "./state.js";

let drawn = {};
let followed = null; // the cue that was last brought into view

export function Words({ video, span, seek }) {
  const { with_text, version } = state.status.indexing;
  const { value: cues = [] } = with_text ? fetched("words", video.id, version, () => api("GET", `videos/${video.id}/words`)) : {};
  if (!cues.length) return null;
  const now = cues.findLastIndex(({ start }) => start <= state.playhead + 0.01);
  // The page is drawn for every frame that plays, and a long talk has thousands of cues.
  const subject = JSON.stringify([video.id, version, cues.length, now, span]);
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
  const { untranscribed, transcribing } = state.status.indexing;
  if (!untranscribed) return null;
  const button = (method, title) => html`<button class="quiet" onClick=${() => act("transcribe", async () => void await api(method, "transcription"))}>${title}</button>`;
  return notice(transcribing
    ? html`Transcribing ${count(untranscribed, "video")}. Each can be searched as soon as it is done. ${button("DELETE", "Stop")}`
    : html`${count(untranscribed, "video")} with sound and no subtitles, so what is said there is not searched. ${button("POST", "Transcribe")}`);
}
