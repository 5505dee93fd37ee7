// The page's one state. Views are functions of it, and every change draws the whole page again.

import { api, withParameters } from "./common.js";

const readAddress = () => Object.fromEntries(new URLSearchParams(location.search));

export const state = {
  // view; the search (see asking.js), with n results shown; a list's filter; and in the player a video, a span from
  // start to end, the span that it began `from`, and the label that is being edited.
  address: readAddress(),
  visit: 0, // counts the steps in the browser's history
  status: null,
  polled: 0, // which request for the status was last taken
  offline: null, // why the status could not be had
  fetched: {}, // see `fetched`
  drafts: JSON.parse(sessionStorage.getItem("drafts") ?? "{}"), // see form.js
  typed: {}, // what the other fields hold, by name
  pending: new Set(), // the names of the actions that await their answer
  lostPictures: new Set(),
  message: null,
  copying: null, // the video whose preview is being made
  playhead: 0,
  frame: null, // the seconds that the timeline has closed in on, if it has
};

const changes = new EventTarget();
export const onChange = (listener) => changes.addEventListener("change", listener);

export function set(values = {}) {
  Object.assign(state, values);
  if (values.drafts) sessionStorage.setItem("drafts", JSON.stringify(state.drafts));
  changes.dispatchEvent(new Event("change"));
}

export const setTyped = (name, value) => set({ typed: { ...state.typed, [name]: value } });
export const link = (values) => withParameters("/", values);

export function go(href) {
  if (href !== location.pathname + location.search) history.pushState(null, "", href);
  arrive();
}

export function arrive() {
  const address = readAddress();
  if (!address.view && address.q !== state.address.q) delete state.typed.query;
  set({ address, visit: state.visit + 1, message: state.message?.bad ? null : state.message });
}

// Changes the address without a step in the history.
export function amend(values) {
  history.replaceState(null, "", link({ ...state.address, ...values }));
  set({ address: readAddress() });
}

// An error holds only while this stays the same. Once it differs, the error's cause may have been mended.
export function situation() {
  const { labels_version, models_version, warnings, indexing, training } = state.status ?? {};
  const loading = indexing?.state === "loading";
  return JSON.stringify([state.offline, labels_version, models_version, warnings, indexing?.version, loading, training?.state]);
}

// Gives { value, error, loading }, and loads anew when `subject` or `version` changes. Through a change of version,
// the old value stays in view. A late answer lands in an entry that has been dropped.
export function fetched(name, subject, version, load) {
  const old = state.fetched[name]?.subject === subject ? state.fetched[name] : null;
  const isStale = !old || old.version !== version || (old.error && old.situation !== situation());
  if (!isStale || old?.loading) return old;
  const entry = { subject, version, situation: situation(), value: old?.value, loading: true };
  state.fetched[name] = entry;
  entry.done = load(() => state.fetched[name] === entry)
    .then((value) => ({ value }), (error) => ({ error: error.message }))
    .then((outcome) => {
      Object.assign(entry, outcome, { loading: false });
      set();
    });
  return entry;
}

export function fetchedLabels() {
  const { labels_version, warnings, indexing } = state.status;
  const version = JSON.stringify([labels_version, warnings, indexing.version, indexing.state]);
  return fetched("labels", "", version, () => api("GET", "labels"));
}

export function fetchedVideos() {
  const { version } = state.status.indexing;
  return fetched("videos", "", version, async () => (version ? api("GET", "videos") : []));
}

export const allLabels = () => fetchedLabels().value?.labels ?? [];
export const allVideos = () => fetchedVideos().value ?? [];

let pollTimer;
let polls = 0;
export async function poll() {
  const turn = ++polls;
  const news = await api("GET", "status").then((status) => ({ status, offline: null }), (error) => ({ offline: error.message }));
  if (turn > state.polled) set({ ...news, polled: turn });
  const calm = state.status?.indexing.state === "ready" && state.status.training.state !== "running";
  clearTimeout(pollTimer);
  if (!document.hidden) pollTimer = setTimeout(poll, calm ? 2000 : 700);
}

// Runs a request once at a time, brings the page up to date, and then shows the error or the text that `work` gives.
export async function act(name, work) {
  if (state.pending.has(name)) return;
  const lastChange = () => fetchedLabels().value?.last_change?.id;
  const before = lastChange();
  state.pending.add(name);
  set({ message: null });
  const message = await work().then((text) => ({ text }), (error) => ({ text: error.message, bad: true }));
  state.pending.delete(name);
  await poll();
  await fetchedLabels().done; // This one may have begun before the change.
  await fetchedLabels().done;
  if (!message.text) return;
  message.situation = situation();
  if (name.startsWith("label") && !message.bad && lastChange() !== before) message.undo = lastChange();
  set({ message });
  if (!message.bad) setTimeout(() => state.message === message && set({ message: null }), message.undo ? 10000 : 4000);
}

export const undo = (change) =>
  act("undo", async () => `Undid ${(await api("POST", withParameters("labels/undo", { change }))).description}.`);
