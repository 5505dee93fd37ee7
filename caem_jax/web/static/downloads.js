// Files that the server makes for the user to keep.

import { html, request, withParameters } from "./common.js";
import { act } from "./state.js";

export const download = (path) => act("download", async () => {
  const response = await request("GET", path);
  const name = decodeURIComponent(response.headers.get("Content-Disposition").match(/(?:="|'')([^"]+)/)[1]);
  const href = URL.createObjectURL(await response.blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
});

export const timelineButtons = (path, values = {}) => html`
  <span class="timelines">For an editor:
    ${["otio", "edl", "fcpxml"].map((format) => html`
      <button class="quiet" onClick=${() => download(withParameters(path, { ...values, format }))}>${format.toUpperCase()}</button>`)}
  </span>`;
