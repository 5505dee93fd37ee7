// Training, each model's scores beside zero-shot, and the choice of the model that searches.

import { $, api, count, make, notice, on, publish, setProgress, setText, state, toast } from "./common.js";

const VERDICTS = { better: "good", worse: "bad" };
let listed = null; // the state of the server that the list of models reflects
let refusal = null; // why training did not start

function cell({ value, interval }, signed) {
  const number = (x) => (signed && x >= 0.05 ? "+" : "") + x.toFixed(1).replace(/^-0\.0$/, "0.0").replace("-", "−");
  return make("td", {}, number(value), interval && make("span", { class: "muted" }, interval.map(number).join(" to ")));
}

function comparison({ labels, videos, held_out_labels, held_out_videos, scores, verdict, explanation }) {
  const head = make("tr", {}, ...["Metric (%)", "Zero-shot", "This model", "Difference"].map((text) => make("th", { scope: "col" }, text)));
  const rows = scores.map(({ metric, zero_shot, trained, difference }) =>
    make("tr", {}, make("th", { scope: "row" }, metric), cell(zero_shot), cell(trained), cell(difference, true)));
  const intervals = scores[0].trained.interval ? "The ranges are 95% intervals over videos." : "That is too few videos for an interval.";
  return [
    notice(explanation, VERDICTS[verdict]),
    make("table", {}, make("thead", {}, head), make("tbody", {}, ...rows)),
    make("p", { class: "muted" }, `Scored on n = ${count(held_out_labels, "label")} in ${count(held_out_videos, "held-out video")}, `
      + `out of ${count(labels, "label")} in ${count(videos, "video")}. ${intervals} `
      + "mIoU is the mean overlap of the best span with the label, and R@1 is how often that overlap is above 0.5. "
      + "A result that you accepted unchanged favours the model that found it."),
  ];
}

async function choose(id) {
  $("models").ariaBusy = "true";
  await api("PUT", "model", { id }).then(
    ({ name }) => toast(`${name} searches from now on.`),
    (error) => (toast(error.message, { bad: true }), markChosen()));
  $("models").ariaBusy = null;
  publish("stale");
}

function markChosen() {
  for (const radio of $("models").querySelectorAll("input")) radio.checked = radio.value === state.status.model.id;
}

function card(model) {
  const radio = make("input", { type: "radio", name: "model", value: model.id, change: () => choose(model.id) });
  const plain = make("div", { class: "muted" }, model.folder ?? "The encoder alone, without any training.");
  return make("div", { class: "panel model" }, make("label", {}, radio, ` ${model.name}`),
    ...(model.comparison ? comparison(model.comparison) : [plain]));
}

async function draw() {
  if (!state.status || state.address.view !== "improve") return;
  const { training, indexing } = state.status;
  const running = training.state === "running";
  const usable = (state.labels?.labels ?? []).filter((label) => label.video_id);
  setText($("label-supply"), `${count(usable.length, "label")} in ${count(new Set(usable.map((l) => l.video_id)).size, "video")}`);
  $("train").disabled = running || indexing.state === "loading";
  $("cancel").hidden = $("training-progress").hidden = !running;
  setProgress($("training-progress"), training.fraction);
  setText($("training-text"), refusal ?? training.message);
  $("training-text").className = refusal || training.state === "failed" ? "notice bad" : "";
  if (!$("models").ariaBusy) markChosen();
  const version = running ? "running" : training.message;
  if (version === listed) return;
  listed = version;
  $("models").replaceChildren(...(await api("GET", "models").then((models) => models.map(card), (error) => [notice(error.message, "bad")])));
  markChosen();
}

async function send(method) {
  refusal = await api(method, "training").then(() => null, (error) => error.message);
  publish("stale");
}

$("train").addEventListener("click", () => send("POST"));
$("cancel").addEventListener("click", () => send("DELETE"));
on("address", () => {
  listed = refusal = null;
  draw();
});
on("status", draw);
on("labels", draw);
