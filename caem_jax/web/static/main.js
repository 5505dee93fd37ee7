// Switches between the views, and follows the server's status.

import { $, address, api, count, go, link, make, notice, on, publish, setProgress, setText, state, toast } from "./common.js";
import "./improve.js";
import "./labels.js";
import "./search.js";
import "./watch.js";

const VIEWS = ["search", "labels", "improve"];

on("address", (now) => {
  const view = VIEWS.includes(now.view) ? now.view : "search";
  for (const name of VIEWS) {
    $(`view-${name}`).hidden = name !== view;
    $(`tab-${name}`).ariaCurrent = name === view ? "page" : null;
  }
  if (view === "search") $("tab-search").href = link({ q: now.q });
  document.title = [{ labels: "Labels", improve: "Improve" }[view] ?? now.q, "caem"].filter(Boolean).join(" – ");
});

addEventListener("popstate", () => publish("address", address()));
addEventListener("click", (event) => {
  const target = event.target.closest("a[href^='/']");
  if (!target || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(target.getAttribute("href"));
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input")) return;
  event.preventDefault();
  if ($("view-search").hidden) go($("tab-search").getAttribute("href"));
  $("query").focus();
  $("query").select();
});

function roughly(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function indexText({ state: phase, videos, seconds, files_done, files_total, seconds_left }) {
  if (phase === "loading") return "Loading the encoder…";
  if (phase === "indexing" && !files_total) return "Looking for videos…";
  if (phase === "indexing") {
    const left = seconds_left == null ? "" : `, ${roughly(seconds_left)} left`;
    return `Indexing ${Math.min(files_done + 1, files_total)} of ${files_total}${left}`;
  }
  const remark = { elsewhere: " · another process is indexing", failed: " · indexing failed" }[phase] ?? "";
  return (videos ? `${count(videos, "video")}, ${roughly(seconds)}` : "No videos") + remark;
}

function showWarnings(texts, kind) {
  if ($("warnings").textContent !== texts.join("")) $("warnings").replaceChildren(...texts.map((text) => notice(text, kind)));
}

on("status", ({ indexing, warnings, folder }) => {
  const busy = ["loading", "indexing"].includes(indexing.state);
  setText($("index-text"), indexText(indexing));
  $("index-text").title = indexing.current ?? folder;
  $("index-progress").hidden = !busy;
  $("rescan").hidden = busy;
  setProgress($("index-progress"), indexing.fraction);
  const failed = indexing.state === "failed";
  showWarnings(failed ? [...warnings, ...indexing.problems] : warnings);
  const [summary, list] = $("problems").children;
  $("problems").hidden = failed || !indexing.problems.length;
  setText(summary, `${count(indexing.problems.length, "file")} could not be read`);
  if (list.textContent !== indexing.problems.join("")) list.replaceChildren(...indexing.problems.map((text) => make("li", {}, text)));
});

$("rescan").addEventListener("click", () =>
  api("POST", "index").then(() => publish("stale"), (error) => toast(error.message, { bad: true })));

let pollTimer;
async function poll() {
  try {
    if (!document.hidden || !state.status) publish("status", await api("GET", "status"));
  } catch (error) {
    showWarnings([error.message], "bad");
  }
  const calm = state.status?.indexing.state === "ready" && state.status.training.state !== "running";
  clearTimeout(pollTimer);
  pollTimer = setTimeout(poll, calm ? 2000 : 700);
}

on("stale", poll);
document.addEventListener("visibilitychange", poll);
publish("address", address());
if (!location.search) $("query").focus();
poll();
