// Helpers with no state: markup, times, and calls of the API.

import htm from "./vendor/htm.module.js";
import { h } from "./vendor/preact.module.js";

export const html = htm.bind(h); // A value in a template becomes text or an attribute, and is never parsed as HTML.
export const $ = (id) => document.getElementById(id);

export const notice = (text, kind = "") => html`<p class="notice ${kind}">${text}</p>`;
export const empty = (title, text) => html`<div class="empty"><h2>${title}</h2><p>${text}</p></div>`;
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const hundredths = (seconds) => Math.round(seconds * 100) / 100;
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
export const overlap = (a, b) => a.start < b.end && b.start < a.end;
export const spanText = ({ start, end }) => `${clock(start)} – ${clock(end)}`;

export function clock(seconds) {
  const total = Math.round(Math.max(seconds, 0) * 100);
  const hours = Math.floor(total / 360000);
  const minutes = Math.floor(total / 6000) % 60;
  const rest = ((total % 6000) / 100).toFixed(2).padStart(5, "0").replace(/0$/, "");
  return hours ? `${hours}:${String(minutes).padStart(2, "0")}:${rest}` : `${minutes}:${rest}`;
}

const NUMBER = String.raw`(\d+\.?\d*|\.\d+)`;
const CLOCK = /^(?:(\d+):)?(\d+):([0-5]?\d(?:\.\d*)?)$/;
const WITH_UNITS = new RegExp(`^(?:${NUMBER} ?h ?)?(?:${NUMBER} ?m(?:in)? ?)?(?:${NUMBER} ?(?:s|sec|seconds?)?)?$`);

// Reads 65.5, 65,5, 1:05.5, 0:01:05.5, 65.5 s and 1 min 5.5 s. Anything else is NaN.
export function secondsIn(typed) {
  const text = typed.normalize("NFKC").trim().toLowerCase().replaceAll(",", ".");
  const found = text && (CLOCK.exec(text) ?? WITH_UNITS.exec(text));
  if (!found) return NaN;
  const [, hours = 0, minutes = 0, seconds = 0] = found;
  return 3600 * hours + 60 * minutes + Number(seconds);
}

export function withParameters(path, values) {
  const given = Object.entries(values).filter(([, value]) => value != null && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

export async function request(method, path, body) {
  const asJson = body && !(body instanceof Blob);
  const options = asJson ? { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } } : { body };
  const response = await fetch(`/api/${path}`, { method, ...options }).catch(() => {
    throw new Error("The server does not answer. If caem serve has stopped, its terminal says why.");
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Error(problem.detail ?? `The server answered with status ${response.status}.`);
}

export async function api(method, path, body) {
  const response = await request(method, path, body);
  return response.status === 204 ? null : response.json();
}
