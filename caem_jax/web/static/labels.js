// Saves labels, and lists them for editing, deleting and restoring.

import { $, api, count, empty, link, make, notice, on, publish, setText, spanText, state, toast, turns } from "./common.js";

const MOST_ROWS = 200;
const newTurn = turns();
let loaded = null; // the versions of the file and of the index that the list reflects
let editor = null; // It outlives a redraw, so that another tab's change does not wipe what is being typed.

export const labelLink = ({ id, video_id, start, end, query }, q) => link({ q: q ?? query, video: video_id, start, end, label: id });

async function reload() {
  const isLatest = newTurn();
  const labels = await api("GET", "labels").catch((error) => {
    loaded = null;
    return { labels: [], removed: [], unread_lines: [], ...state.labels, problem: error.message };
  });
  if (isLatest()) publish("labels", labels);
}

// Gives the answer, or null after an error has been shown.
async function change(method, path, body, message, undo) {
  let answer = null;
  try {
    answer = (await api(method, path, body)) ?? true;
  } catch (error) {
    toast(error.message, { bad: true });
  }
  await reload();
  if (answer) toast(message, { undo });
  return answer;
}

const restoreLabel = (id) => change("POST", `labels/${id}/restore`, null, "Label restored.");
export const deleteLabel = (id) => change("DELETE", `labels/${id}`, null, "Label deleted.", () => restoreLabel(id));
export const saveLabel = (id, values) =>
  id ? change("PATCH", `labels/${id}`, values, "Label updated.") : change("POST", "labels", values, "Label saved.");

function about(label, remark) {
  return make("div", { class: "about" }, make("div", { dir: "auto" }, label.query),
    make("div", { class: "muted" }, make("bdi", {}, label.video), ` · ${spanText(label)}`, remark && ` · ${remark}`));
}

function button(label, text, click) {
  return make("button", { class: "quiet", "data-key": `${text} ${label.id}`, "aria-label": `${text}: ${label.query}`, click }, text);
}

const focusOn = (key) => [...$("view-labels").querySelectorAll("[data-key]")].find((node) => node.dataset.key === key)?.focus();

function edit(label) {
  const field = (text, name, attributes) =>
    make("label", { class: name === "query" && "wide" }, text, make("input", { name, value: label[name], required: true, ...attributes }));
  const time = { type: "number", min: 0, step: "any" };
  const finish = (id) => {
    editor = null;
    draw();
    focusOn(`Edit ${id}`);
  };
  const submit = async (event) => {
    event.preventDefault();
    const { query, start, end } = event.target.elements;
    const saved = await saveLabel(label.id, { query: query.value, start: start.valueAsNumber, end: end.valueAsNumber });
    if (saved) finish(saved.id);
  };
  const form = make("form", { class: "editor", submit, keydown: (event) => event.key === "Escape" && finish(label.id) },
    field("Sentence", "query", { maxlength: 1000, dir: "auto" }), field("Start (s)", "start", time), field("End (s)", "end", time),
    make("button", { class: "primary" }, "Save"), make("button", { type: "button", click: () => finish(label.id) }, "Cancel"));
  editor = { id: label.id, node: make("li", {}, form) };
  draw();
  form.elements.query.focus();
}

function row(label) {
  if (editor?.id === label.id) return editor.node;
  return make("li", {}, about(label, !label.video_id && "its video is not indexed"),
    label.video_id && make("a", { class: "quiet", href: labelLink(label), "aria-label": `Watch: ${label.query}` }, "Watch"),
    button(label, "Edit", () => edit(label)), button(label, "Delete", () => deleteLabel(label.id)));
}

function notesOn({ labels, removed, unread_lines: unread, problem }, matching) {
  const lost = removed.filter((label) => label.elsewhere).length;
  return [
    problem && notice(problem, "bad"),
    unread.length && notice(`The file has ${count(unread.length, "row")} without a usable label, first on line ${unread[0]}. Such rows are kept as they are.`),
    lost && notice(`Another program has changed or removed ${count(lost, "label")} saved here. If that was not meant, restore from the list below.`),
    matching.length > MOST_ROWS && notice(`These are the last ${MOST_ROWS} of ${count(matching.length, "label")}. Use the filter to find others.`),
    !labels.length && !problem && empty("No labels yet", "Open a result, adjust its ends if need be, and press Save label."),
    labels.length && !matching.length && empty("No label matches", "Try other words in the filter."),
  ].filter(Boolean);
}

function draw() {
  if (!state.labels) return;
  const { labels, removed } = state.labels;
  $("label-count").hidden = !labels.length;
  $("label-count").textContent = labels.length;
  if (state.address.view !== "labels") return;
  const words = $("label-filter").value.toLowerCase();
  const matches = (label) => `${label.query} ${label.video}`.toLowerCase().includes(words);
  const [matching, focused] = [labels.filter(matches), document.activeElement];
  const rows = matching.slice(-MOST_ROWS).reverse().map(row);
  $("labels-note").replaceChildren(...notesOn(state.labels, matching));
  $("labels").replaceChildren(...(editor && !rows.includes(editor.node) ? [editor.node] : []), ...rows);
  $("removed-box").hidden = !removed.length;
  $("removed-box").firstChild.textContent = `Removed (${removed.length})`;
  $("removed").replaceChildren(...removed.filter(matches).slice(0, MOST_ROWS).map((label) =>
    make("li", {}, about(label, label.elsewhere && "changed or removed by another program"), button(label, "Restore", () => restoreLabel(label.id)))));
  if (focused.isConnected) focused.focus();
  else focusOn(focused.dataset.key);
}

$("label-filter").addEventListener("input", draw);
on("labels", draw);
on("address", draw);
on("status", ({ labels_file, labels_version, indexing }) => {
  setText($("labels-file"), labels_file);
  const version = `${labels_version} ${indexing.videos} ${indexing.state === "loading"}`;
  if (version === loaded) return;
  loaded = version;
  reload();
});
