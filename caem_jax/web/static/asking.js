// What is asked: the search box, a picture in place of a sentence, and which videos count.

import { $, api, html, withParameters } from "./common.js";
import { act, go, link, setTyped, state } from "./state.js";

const MOST_BYTES = 32 << 20;

const narrowing = ({ in: source, only, not, after, before } = state.address) => ({ in: source, only, not, after, before });
export const asked = ({ q, like, name, but } = state.address) => ({ q, like, name, but, ...narrowing() });
export const isAsked = () => Boolean(state.address.q || state.address.like);
// The query as a label's sentence. Marks around the whole of it only said how to search.
export const askedSentence = () => state.address.q?.replace(/^["“„«]([^"“”„«»]*)["”“»]$/, "$1");

// A part of a name is enough, unless it is written as a glob.
const glob = (text) => text && (/[*?]/.test(text) ? text : `*${text.replaceAll("[", "[[]")}*`);

export const query = ({ q, like, in: source } = state.address) => (like ? { like } : { q, in: source });
export const filters = ({ only, not, after, before } = state.address) => ({ include: glob(only), exclude: glob(not), after, before });

function search(values) {
  delete state.fetched.answer;
  go(link({ ...narrowing(), ...values }));
}

export const searchLike = (like, name) => search({ like, name, in: null });
export const searchWords = (q, but) => search({ q: q.slice(0, 1000), but }); // `but` is a moment to leave out.

const searchPicture = (file) => act("picture", async () => {
  if (file.size > MOST_BYTES) throw new Error(`${file.name} is larger than the limit of ${MOST_BYTES >> 20} MB. Give a smaller picture.`);
  searchLike((await api("POST", withParameters("pictures", { name: file.name }), file)).id, file.name);
});

addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
for (const [kind, holder] of [["drop", "dataTransfer"], ["paste", "clipboardData"]]) {
  addEventListener(kind, (event) => {
    const [file] = event[holder].files;
    // Text that is copied from an office program comes with a picture of itself.
    if (!file || (kind === "paste" && event[holder].types.includes("text/plain"))) return;
    event.preventDefault();
    searchPicture(file);
  });
}

let isTyping = false; // A date is valid after each digit, so only one from the calendar counts at once.

function Narrow() {
  const values = narrowing();
  const change = (name) => (event) => go(link({ ...asked(), [name]: event.target.value.trim() }));
  const onKeyDown = ({ key, target }) => {
    isTyping = true;
    if (key === "Enter") target.blur();
  };
  const field = (name, title, type) => html`
    <label>${title}<input id="narrow-${name}" key=${values[name]} type=${type} defaultValue=${values[name] ?? ""}
      onBlur=${(event) => event.target.value.trim() !== (values[name] ?? "") && change(name)(event)}
      onChange=${(event) => type === "date" && !isTyping && event.target.blur()}
      onPointerDown=${() => (isTyping = false)} onKeyDown=${onKeyDown}/></label>`;
  const set = Object.values(values).filter(Boolean).length;
  return html`
    <details id="narrow">
      <summary class="muted">Narrow the search${set > 0 && html` <span class="count noted">${set}</span>`}</summary>
      <div class="editor">
        ${(state.status?.indexing.with_text > 0 || values.in) && html`
          <label>Search in<select id="narrow-in" value=${values.in ?? ""} onChange=${change("in")}>
            <option value="">Both</option><option value="picture">The picture</option><option value="speech">Speech</option>
          </select></label>`}
        ${field("only", "Folder or name has", "text")}${field("not", "But not", "text")}
        ${field("after", "From the date", "date")}${field("before", "Before the date", "date")}
      </div>
    </details>`;
}

export function SearchBox() {
  const { q = "", like, name, video } = state.address;
  const text = state.typed.query ?? q;
  const submit = (event) => {
    event.preventDefault();
    search({ q: text.trim().replace(/\s+/g, " ") });
  };
  const choose = ({ target }) => {
    searchPicture(target.files[0]);
    target.value = "";
  };
  return html`
    <form id="search-form" role="search" onSubmit=${submit}>
      <input id="query" type="search" maxlength="1000" autocomplete="off" aria-label="Describe a moment" dir="auto" value=${text}
        placeholder=${like ? `Like ${name ?? "a picture"}` : "Describe a moment, such as a car turns left"} onInput=${(event) => setTyped("query", event.target.value)}/>
      <button class="primary">Search</button>
      <button type="button" class="quiet" title="Search for what looks like a picture. You can also drop or paste one." onClick=${() => $("picture").click()}>
        ${state.pending.has("picture") ? "Reading…" : "By picture"}
      </button>
      <input id="picture" type="file" accept="image/*" hidden onChange=${choose}/>
      ${(isAsked() || video) && html`<a class="quiet" href="/">All videos</a>`}
    </form>
    ${isAsked() && html`<${Narrow}/>`}`;
}
