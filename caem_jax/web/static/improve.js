// Training, each model's scores beside zero-shot, and the choice of the model that searches.

import { api, count, html, notice } from "./common.js";
import { act, fetched, fetchedLabels, state } from "./state.js";

const VERDICTS = { better: "good", worse: "bad" };

function cell({ value, interval }, signed) {
  const number = (x) => (signed && x >= 0.05 ? "+" : "") + x.toFixed(1).replace(/^-0\.0$/, "0.0").replace("-", "−");
  return html`<td>${number(value)}${interval && html`<span class="muted">${interval.map(number).join(" to ")}</span>`}</td>`;
}

function comparison({ labels, videos, held_out_labels, held_out_videos, scores, verdict, explanation }) {
  const intervals = scores[0].trained.interval ? "The ranges are 95% intervals over videos." : "That is too few videos for an interval.";
  const method = `Scored on n = ${count(held_out_labels, "label")} in ${count(held_out_videos, "held-out video")}, `
    + `out of ${count(labels, "label")} in ${count(videos, "video")}. ${intervals} `
    + "mIoU is the mean overlap of the best span with the label, and R@1 is how often that overlap is above 0.5. "
    + "A result that you accepted unchanged favours the model that found it.";
  return html`
    ${notice(explanation, VERDICTS[verdict])}
    <table>
      <thead><tr>${["Metric (%)", "Zero-shot", "This model", "Difference"].map((text) => html`<th scope="col">${text}</th>`)}</tr></thead>
      <tbody>
        ${scores.map(({ metric, zero_shot, trained, difference }) => html`
          <tr><th scope="row">${metric.replace(",", ", ")}</th>${cell(zero_shot)}${cell(trained)}${cell(difference, true)}</tr>`)}
      </tbody>
    </table>
    <p class="muted">${method}</p>`;
}

function card({ id, name, folder, problem, comparison: scores }) {
  const choose = () => act(`choose ${id}`, () => api("PUT", "model", { id }).then(() => `${name} searches from now on.`));
  const remove = () => confirm(`Delete ${name} for good? Your labels stay.`)
    && act(`delete ${id}`, () => api("DELETE", `models/${id}`).then(() => `${name} was deleted.`));
  const chosen = [...state.pending].find((action) => action.startsWith("choose ")) ?? `choose ${state.status.model.id}`;
  return html`
    <div key=${id} class="panel model">
      <div class="row">
        <label><input type="radio" name="model" checked=${chosen === `choose ${id}`} onChange=${choose}/> ${name}</label>
        ${id.startsWith("model_") && html`<button class="quiet" aria-label="Delete ${name}" onClick=${remove}>Delete</button>`}
      </div>
      ${problem && notice(problem, "bad")}
      ${scores ? comparison(scores) : html`<div class="muted">${folder ?? "The encoder alone, without any training."}</div>`}
    </div>`;
}

export function Improve() {
  const { training, indexing, models_version } = state.status;
  const { value: labels, error: labelsError } = fetchedLabels();
  const { value: models = [], error } = fetched("models", "", models_version, () => api("GET", "models"));
  const supply = labels?.supply;
  const running = training.state === "running";
  // A button that is disabled would lose the focus.
  const canTrain = !running && indexing.state !== "loading" && supply?.enough;
  const send = (method) => act("training", () => api(method, "training").then(() => null));
  return html`
    <section id="improve" class="narrow" tabindex="-1">
      <h1>Improve</h1>
      <div class="panel" tabindex="-1">
        <p>Train a model on your labels. Some of the labelled videos are held out, to compare it with zero-shot search.
          ${" "}You can go on searching meanwhile.</p>
        <div class="row actions">
          <button class="primary" aria-disabled=${!canTrain} onClick=${() => canTrain && send("POST")}>Train a model</button>
          ${running && html`<button onClick=${() => send("DELETE")}>Cancel</button>`}
          <span id="label-supply" class="muted">
            ${labelsError ?? (supply && [`${count(supply.labels, "label")} in ${count(supply.videos, "video")}.`, ...supply.notes].join(" "))}
          </span>
        </div>
        ${running && html`<progress aria-label="Training" key=${training.fraction == null} value=${training.fraction ?? undefined}/>`}
        <p id="training-text" role="status" class=${training.state === "failed" ? "notice bad" : ""}>${training.message}</p>
      </div>
      <fieldset tabindex="-1"><legend>The model that searches</legend>${error && notice(error, "bad")}${models.map(card)}</fieldset>
    </section>`;
}
