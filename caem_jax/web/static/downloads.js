// Files that the server makes for the user to keep.

import { html, request, withParameters } from "./common.js";
import { act } from "./state.js";

export const download = (path, body) => act(path, async () => {
  const response = await request(body ? "POST" : "GET", path, body);
  const name = decodeURIComponent(response.headers.get("Content-Disposition").match(/(?:="|'')([^"]+)/)[1]);
  const href = URL.createObjectURL(await response.blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
});

export const timelineButtons = (title, path, body) => html`
  <span class="timelines">${title}:
    ${["otio", "edl", "fcpxml"].map((format) => html`
      <button class="quiet" onClick=${() => download(withParameters(path, { format }), body)}>${format.toUpperCase()}</button>`)}
  </span>`;
