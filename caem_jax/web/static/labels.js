// The list of labels: editing, deleting, restoring, undoing, and linking those whose video is missing.

import { api, count, empty, html, notice, spanText } from "./common.js";
import { timelineButtons } from "./downloads.js";
import { deleteLabel, Form, formFor, save, setDraft, type } from "./form.js";
import { act, allVideos, amend, fetchedLabels, link, setTyped, state, undo } from "./state.js";

const PAGE = 200;

const shown = () => Math.max(Math.trunc(state.address.n) || 0, PAGE);
const showMore = (total) => total > shown() && html`<button class="more" onClick=${() => amend({ n: shown() + PAGE })}>Show more</button>`;

function about({ query, video, ...label }, remark) {
  return html`
    <div class="about">
      <div dir="auto">${query}</div>
      <div class="muted"><bdi>${video}</bdi> · ${spanText(label)}${remark && html` · <span class="remark">${remark}</span>`}</div>
    </div>`;
}

const button = (label, text, onClick) => html`<button class="quiet" aria-label="${text}: ${label.query}" onClick=${onClick}>${text}</button>`;

function editor(label) {
  const form = formFor(label.id, {});
  const cancel = () => setDraft(label.id, null);
  return html`
    <${Form} form=${form} onSubmit=${() => save(form, !form.label)} onKeyDown=${(event) => event.key === "Escape" && cancel()}>
      <button class="primary">Save</button>
      <button type="button" onClick=${cancel}>Cancel</button>
    <//>`;
}

function row(label) {
  const { id, video_id, start, end, query } = label;
  const edit = (event) => {
    const item = event.target.closest("li");
    type(formFor(id, {}), {});
    item.querySelector("input").focus();
  };
  const watch = link({ q: query, video: video_id, start, end, label: id });
  return html`
    <li key=${id} tabindex="-1">
      ${state.drafts[id] ? editor(label) : html`
        ${about(label, label.problem)}
        ${video_id && html`<a class="quiet" href=${watch} aria-label="Watch: ${query}">Watch</a>`}
        ${button(label, "Edit", edit)}
        ${button(label, "Delete", () => deleteLabel(label))}`}
    </li>`;
}

function removedRow(label) {
  const restore = () => act(`label ${label.id}`, () => api("POST", `labels/${label.id}/restore`).then(() => "Label restored."));
  return html`
    <li key=${label.id} tabindex="-1">
      ${about(label, label.elsewhere && "changed or removed by another program")}${button(label, "Restore", restore)}
    </li>`;
}

function linkRow([name, labels]) {
  const path = state.typed[`link ${name}`] ?? "";
  const submit = (event) => {
    event.preventDefault();
    act(`label ${name}`, async () => {
      const video = allVideos().find((each) => each.path === path);
      if (!video) throw new Error("Choose one of the indexed videos from the list.");
      await api("PATCH", `labels/${labels[0].id}`, { video_id: video.id, whole_video: true });
      return `${count(labels.length, "label")} linked to ${path}.`;
    });
  };
  return html`
    <li key=${name} tabindex="-1">
      <div class="about"><bdi>${name}</bdi><div class="muted">${count(labels.length, "label")} · ${labels[0].problem}</div></div>
      <form class="row" onSubmit=${submit}>
        <input list="paths" placeholder="Choose a video" aria-label="The video for ${name}" value=${path}
          onInput=${(event) => setTyped(`link ${name}`, event.target.value)}/>
        <button aria-label="Link: ${name}">Link</button>
      </form>
    </li>`;
}

function missingVideos(labels) {
  const groups = new Map();
  for (const label of labels.filter(({ video_id }) => !video_id)) {
    if (!groups.has(label.video)) groups.set(label.video, []);
    groups.get(label.video).push(label);
  }
  return groups.size > 0 && state.status.indexing.state === "ready" && html`
    <details class="box">
      <summary>Link the labels of ${count(groups.size, "missing video")}</summary>
      <datalist id="paths">${allVideos().map(({ path }) => html`<option value=${path}/>`)}</datalist>
      <ul class="list">${[...groups].slice(0, shown()).map(linkRow)}</ul>${showMore(groups.size)}
    </details>`;
}

function serverNotice({ text, dismissible }) {
  const dismiss = () => act("dismiss", () => api("POST", "labels/dismiss"));
  return html`<div class="notice row"><span>${text}</span>${dismissible && html`<button class="quiet" onClick=${dismiss}>Dismiss</button>`}</div>`;
}

export function Labels() {
  const { value, error } = fetchedLabels();
  const { labels = [], removed = [], notices = [], last_change: last } = value ?? {};
  const { filter = "" } = state.address;
  const matches = (label) => `${label.query} ${label.video}`.toLowerCase().includes(filter.toLowerCase());
  const matching = labels.filter(matches);
  const listed = matching.slice(-shown()).reverse();
  const unlisted = Object.values(state.drafts).map(({ base }) => base).filter((base) => base && !listed.some(({ id }) => id === base.id));
  return html`
    <section class="narrow" tabindex="-1">
      <div class="row">
        <h1>Labels</h1>
        <input type="search" aria-label="Filter the labels" placeholder="Filter" value=${filter} onInput=${(event) => amend({ filter: event.target.value })}/>
      </div>
      <p class="muted">Each change is saved at once to <code>${state.status.labels_file}</code>.
        ${labels.length > 0 && timelineButtons("For an editor", "labels/timeline")}</p>
      ${last && html`<p><button class="undo" onClick=${() => undo(last.id)}>Undo ${last.description}</button></p>`}
      ${error && !state.status.warnings.includes(error) && notice(error, "bad")}
      <div>${notices.map(serverNotice)}</div>
      ${missingVideos(matching)}
      ${value && !labels.length && !notices.length && empty("No labels yet", "Open a result, adjust its ends if need be, and press Save label.")}
      ${labels.length > 0 && !matching.length && empty("No label matches", "Try other words in the filter.")}
      <ul id="labels" class="list">${[...unlisted, ...listed].map(row)}</ul>${showMore(matching.length)}
      ${removed.length > 0 && html`
        <details class="box">
          <summary>Removed (${removed.length})</summary>
          <ul class="list">${removed.filter(matches).slice(0, shown()).map(removedRow)}</ul>${showMore(removed.filter(matches).length)}
        </details>`}
    </section>`;
}
