// What every view uses: the API, the address, the shared state, and a few helpers.

export const $ = (id) => document.getElementById(id);

// Children are appended as nodes or as text, and never parsed as HTML.
export function make(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.filter((child) => child !== false && child != null));
  return node;
}

export const notice = (text, kind = "") => make("p", { class: `notice ${kind}` }, text);
export const empty = (title, text) => make("div", { class: "empty" }, make("h2", {}, title), make("p", {}, text));
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const hundredths = (seconds) => Math.round(seconds * 100) / 100;
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
export const spanText = ({ start, end }) => `${clock(start)} – ${clock(end)}`;

export function clock(seconds) {
  const tenths = Math.round(seconds * 10);
  const [hours, minutes] = [Math.floor(tenths / 36000), Math.floor(tenths / 600) % 60];
  const rest = ((tenths % 600) / 10).toFixed(1).padStart(4, "0");
  return hours ? `${hours}:${String(minutes).padStart(2, "0")}:${rest}` : `${minutes}:${rest}`;
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text; // A screen reader would repeat it.
}

export function setProgress(bar, fraction) {
  if (fraction == null) bar.removeAttribute("value");
  else bar.value = fraction;
}

export function withParameters(path, values) {
  const given = Object.entries(values).filter(([, value]) => value != null && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

export async function request(method, path, body) {
  const options = body ? { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } } : {};
  const response = await fetch(`/api/${path}`, { method, ...options }).catch(() => {
    throw new Error("The server does not answer. Check that caem serve is still running.");
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Error(problem.detail ?? `The server answered with status ${response.status}.`);
}

export async function api(method, path, body) {
  const response = await request(method, path, body);
  return response.status === 204 ? null : response.json();
}

// The address holds the view, the search, and the open video with its span.
export const address = () => Object.fromEntries(new URLSearchParams(location.search));
export const link = (values) => withParameters("/", values);

export function go(href) {
  if (href !== location.pathname + location.search) history.pushState(null, "", href);
  publish("address", address());
}

export const state = { address: address(), status: null, labels: null, results: [] };
const listeners = new EventTarget();
export const on = (name, listener) => listeners.addEventListener(name, () => listener(state[name]));

export function publish(name, value) {
  state[name] = value;
  listeners.dispatchEvent(new Event(name));
}

// Numbers the calls of a slow task, so that a late answer cannot replace a newer one.
export function turns() {
  let latest = 0;
  return () => {
    const turn = ++latest;
    return () => turn === latest;
  };
}

let toastTimer;
export function toast(text, { bad = false, undo } = {}) {
  const close = () => $("toast").replaceChildren();
  const act = () => (close(), undo?.());
  const button = (bad || undo) && make("button", { class: "quiet", click: act }, undo ? "Undo" : "Dismiss");
  $("toast").replaceChildren(make("div", { class: bad && "bad" }, make("span", {}, text), button));
  clearTimeout(toastTimer);
  if (!bad) toastTimer = setTimeout(close, undo ? 10000 : 3000);
}
