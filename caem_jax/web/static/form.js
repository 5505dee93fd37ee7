// A label's form, in the player or in the list. What is typed lives in state.drafts, so no redraw or reload drops it.
//
// A draft lies under its label's id, or under a key for a span that is no label yet. It holds the fields that were
// typed, the label that it edits as `base`, whether that has `gone`, the ends that were `marked`, any `note`, and whether a save was `refused`.

import { api, clock, html, notice, overlap, secondsIn, spanText } from "./common.js";
import { act, allLabels, allVideos, amend, fetchedLabels, set, state } from "./state.js";

const SIDES = ["start", "end"];
const FIELDS = ["query", ...SIDES];

const textsOf = ({ query = "", start, end }) => ({ query, start: start == null ? "" : clock(start), end: end == null ? "" : clock(end) });

// `initial` has the video_id, and the values that stand in the fields until others are typed.
export function formFor(key, initial) {
  const draft = state.drafts[key] ?? {};
  const label = allLabels().find(({ id }) => id === key);
  const texts = { ...textsOf({ ...draft.base, ...label, ...initial }), ...draft.typed };
  const saved = textsOf(label ?? {});
  const changed = FIELDS.filter((name) => texts[name] !== saved[name]);
  const [start, end] = SIDES.map((side) => (label && !changed.includes(side) ? label[side] : secondsIn(texts[side])));
  const video = allVideos().find(({ id }) => id === (label ?? draft.base ?? initial).video_id);
  return { key, draft, label, texts, changed, video, span: { start, end } };
}

export function setDraft(key, draft) {
  const { [key]: _, ...drafts } = state.drafts;
  set({ drafts: draft ? { ...drafts, [key]: draft } : drafts });
}

export function type({ key, label }, texts, more = {}) {
  const draft = state.drafts[key];
  setDraft(key, { ...draft, base: label ?? draft?.base, typed: { ...draft?.typed, ...texts }, refused: null, ...more });
}

// Whether the form has left its label for another moment, which must not replace it.
export function isAnotherMoment({ label, draft, span, changed }) {
  if (!label) return true;
  const isElsewhere = span.start < span.end && !overlap(span, label);
  return isElsewhere || changed.length === FIELDS.length || SIDES.every((side) => draft.marked?.[side]);
}

function mistakeIn({ texts, span, video, changed }, asNew) {
  const unread = SIDES.find((side) => Number.isNaN(span[side]));
  if (unread) return `The ${unread} is ${texts[unread].trim() ? "not a time" : "missing"}. Write it as 65.5 or as 1:05.5.`;
  if (span.start >= span.end) return `A span must end after it starts, unlike ${spanText(span)}.`;
  if (span.start >= video?.duration && SIDES.some((side) => changed.includes(side))) {
    return `The span starts at ${clock(span.start)}, and the video ends at ${clock(video.duration)}.`;
  }
  if (!texts.query.trim()) return "The sentence is missing. Describe the moment in it.";
  return asNew && !video ? "Its video is missing, so it cannot be saved as a new label." : null;
}

// Only the fields that were changed are sent, so the others keep every digit.
export function save(form, asNew) {
  const { key, label, texts, span, changed } = form;
  if (mistakeIn(form, asNew)) return type(form, {}, { refused: { asNew } });
  const values = { query: texts.query, ...span };
  const { visit } = state;
  return act(`label ${key}`, async () => {
    const saved = asNew
      ? await api("POST", "labels", { ...values, video_id: form.video.id })
      : await api("PATCH", `labels/${label.id}`, Object.fromEntries(changed.map((name) => [name, values[name]])));
    const { value } = fetchedLabels();
    const labels = [...allLabels().filter(({ id }) => id !== saved.id && (asNew || id !== label.id)), saved];
    state.fetched.labels = { subject: "", value: { ...value, labels } };
    const typedSince = Object.entries(state.drafts[key]?.typed ?? {}).filter(([name, text]) => text !== texts[name]);
    if (typedSince.length) setDraft(saved.id, { base: saved, typed: Object.fromEntries(typedSince) });
    if (!typedSince.length || key !== saved.id) setDraft(key, null);
    if (state.visit === visit && state.address.video) watch(saved);
    const cut = span.end - saved.end > 0.01 ? " Its end was cut to the video's." : "";
    return `Label ${asNew ? "saved" : "updated"}. ${spanText(saved)}, “${saved.query}”.${cut}`;
  });
}

export const deleteLabel = ({ id }) =>
  act(`label ${id}`, async () => {
    await api("DELETE", `labels/${id}`);
    setDraft(id, null);
    return "Label deleted.";
  });

export const opened = ({ from, start = "", end = "" } = state.address) => from ?? `${start}-${end}`;
export const draftKey = (video, span) => `${video} ${span} ${state.address.q ?? ""}`;
export const hasOtherTimes = (draft) => SIDES.some((side) => draft?.typed?.[side] != null);
const watch = ({ id, start, end }) => amend({ label: id, start, end, from: opened() });

// A label's id changes with its values. When it goes, its form moves to the new row that is most like it.
let known = null;
export function followLabels() {
  const labels = fetchedLabels().value?.labels;
  if (!labels || labels === known || state.pending.size) return;
  const earlier = new Map(known?.map((label) => [label.id, label]));
  const least = known ? 0.5 : 1.5; // After a reload, any row may be new.
  known = labels;
  for (const key of new Set([state.address.label, ...Object.keys(state.drafts)])) {
    const draft = state.drafts[key];
    const base = earlier.get(key) ?? (draft?.gone ? null : draft?.base);
    if (!base || labels.some(({ id }) => id === key)) continue;
    const likeness = (label) => FIELDS.filter((name) => label[name] === base[name]).length + overlap(label, base) / 2;
    const isHeir = (label) => !earlier.has(label.id) && !state.drafts[label.id] && likeness(label) >= least
      && (label.video === base.video || (label.video_id && label.video_id === base.video_id) || likeness(label) > 3);
    const [heir] = labels.filter(isHeir).sort((a, b) => likeness(b) - likeness(a));
    if (draft && heir) {
      const note = likeness(heir) < 3 && `This label has meanwhile become “${heir.query}”, ${spanText(heir)}. Saving puts what you typed into that row.`;
      setDraft(key, null);
      setDraft(heir.id, { ...draft, base: heir, note });
    } else if (draft) {
      setDraft(key, { ...draft, note: null, gone: true });
    }
    if (heir && state.address.label === key) watch(heir);
  }
}

export function Form({ form, onSubmit, onKeyDown, onTyped, children }) {
  const onInput = ({ target }) => {
    type(form, { [target.name]: target.value });
    onTyped?.();
  };
  const field = (title, name) => html`
    <label class=${name}>${title}
      <input name=${name} value=${form.texts[name]} onInput=${onInput} maxlength="1000" autocomplete="off" dir="auto"/>
    </label>`;
  const submit = (event) => {
    event.preventDefault();
    onSubmit();
  };
  const error = form.draft.refused && mistakeIn(form, form.draft.refused.asNew); // It goes with its cause.
  return html`
    <form class="editor" onSubmit=${submit} onKeyDown=${onKeyDown}>
      ${field("Sentence", "query")}${field("Start", "start")}${field("End", "end")}${children}
      <div class="remarks" role="status">
        ${form.draft.gone && !form.label && notice("This label has meanwhile been removed. Saving adds it again.")}
        ${form.draft.note && notice(form.draft.note)}${error && notice(error, "bad")}
      </div>
    </form>`;
}
