"""The report's figures: first the paper's, and then our own."""

import collections
import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from caem_jax import files, metrics
from caem_jax.data import positions
from caem_jax.data.positions import every_moment
from caem_jax.evaluation import published
from caem_jax.evaluation.report import canvas
from caem_jax.evaluation.report.comparison import Comparison
from caem_jax.evaluation.report.methods import Method, contents, have_positions
from caem_jax.evaluation.report.paper_tables import analysed_metric, lambda_study, transferred
from caem_jax.evaluation.report.runs import UNREADABLE
from caem_jax.evaluation.tables import Estimate, as_printed
from caem_jax.paper.tca import LONG_EVENT
from caem_jax.readers.annotations import Query

BINS = 5
FEWEST_IN_A_BIN = 5
TOO_FEW = f" fewer than {FEWEST_IN_A_BIN} moments, so no score"
MOST_ANSWERS = 6  # to a case
LONGEST_NAME = 30  # characters beside a bar
PANEL = (canvas.COLUMN, 1.55)


class Drawing(NamedTuple):
    name: str
    caption: str
    figure: canvas.Figure
    like: str = ""  # the paper's figure that it stands for


def drawings(comparison: Comparison, query_ids: Sequence[str], warnings: list[str]) -> Iterator[Drawing]:
    """Those for which there is anything to draw. `query_ids` choose the cases."""
    yield from phi_curves(comparison)
    yield from lambda_curves(comparison)
    yield from transfer_bars(comparison)
    yield from cases(comparison, query_ids)
    yield from _densities(comparison)
    for method in comparison.trained:
        path = method.runs[0].folder.examples_file
        try:
            yield from tca_pictures(json.loads(path.read_bytes())["tca"])
            break
        except UNREADABLE as error:
            warnings.append(f"{path} cannot be read ({error}), so its examples are not drawn.")
    yield from _scores_by_position(comparison)
    yield from _learning_curves(comparison)


def _split_name(split: str) -> str:
    return canvas.literal(published.SPLIT_NAMES.get(split, as_printed(split)), 26)


def _spread(methods: Sequence[Method]) -> str:
    return ", with the standard deviation over seeds" if any(len(method.runs) > 1 for method in methods) else ""


def _line(axes: Any, points: Mapping[float, Estimate | None], label: str, index: int, **changes: Any) -> None:
    known = [(at, own.value, own.deviation or 0) for at, own in sorted(points.items()) if own]
    if known:
        style = canvas.line_style(index) | {"markevery": max(len(known) // 12, 1), "elinewidth": 0.5} | changes
        # Matplotlib leaves a label that starts with an underscore out of the legend.
        axes.errorbar(*zip(*known, strict=True), label=" " + canvas.literal(label, 52), **style)
        axes.grid(alpha=0.3)


def _phi_sweeps(comparison: Comparison) -> dict[str, dict[float, Method]]:
    """Each method that was run at three values of φ or more, under its name."""
    families: dict[str, dict[float, Method]] = collections.defaultdict(dict)
    for method in comparison.trained:
        run = method.runs[0]
        families[files.digest(run.identity("tca.probability"))][run.settings.batches.tca_probability] = method
    swept = [family for family in families.values() if len(family) > 2]
    names = [family[max(family)].runs[0].paper_name for family in swept]
    if len(set(names)) < len(names):
        names = [family[max(family)].label for family in swept]
    return dict(zip(names, swept, strict=True))


def phi_curves(comparison: Comparison) -> Iterator[Drawing]:
    sweeps = _phi_sweeps(comparison)
    if not sweeps:
        return
    metric = analysed_metric(comparison.trained)
    shifted = [split for split in comparison.splits if comparison.trained[0].discount(split, metric)][-1:]
    figure, axes = canvas.grid(len(comparison.splits) + len(shifted), 1, (canvas.COLUMN, 1.25), sharex=True)
    for name, by_phi in sweeps.items():
        index = next(method.style for method in comparison.trained if method in by_phi.values())
        for panel, split in zip(axes[:, 0], comparison.splits, strict=False):
            _line(panel, {phi: method.mean(split, metric) for phi, method in by_phi.items()}, name, index)
            panel.set(title=_split_name(split), ylabel=published.spelt(metric))
        for split in shifted:
            _line(axes[-1, 0], {phi: method.discount(split, metric) for phi, method in by_phi.items()}, name, index)
            axes[-1, 0].set(title=f"Discount ratio on {_split_name(split)}; lower is better", ylabel="D-Ratio Δ")
    axes[-1, 0].set_xlabel("random ratio φ")
    subject = f"{published.spelt(metric)}{' and the discount ratio Δ' if shifted else ''}"
    caption = f"{subject} by the random ratio φ of TCA{_spread(comparison.trained)}"
    yield Drawing("phi", caption, canvas.with_legend(figure), "Figure 4, and φ in Figure 5")


def lambda_curves(comparison: Comparison) -> Iterator[Drawing]:
    if study := lambda_study(comparison):
        figure, ((panel,),) = canvas.grid(1, 1, (canvas.COLUMN, 1.8))
        colour = canvas.line_style(study.method.style)["color"]
        for index, (split, curve) in enumerate(study.curves.items()):
            _line(panel, curve, _split_name(split), index, color=colour)
        panel.set(xlabel="balance factor λ", ylabel=published.spelt(study.metric))
        if study.is_gain:
            panel.axhline(0, color="0.5", linewidth=0.8)
            panel.set_ylabel(f"gain in {published.spelt(study.metric)}")
        caption = study.subject + _spread(comparison.trained)
        yield Drawing("lambda", caption, canvas.with_legend(figure, 3), "Figure 5" if study.is_gain else "")


def transfer_bars(comparison: Comparison) -> Iterator[Drawing]:
    methods = transferred(comparison, "2D-TAN")
    if not methods:
        return
    figure, axes = canvas.grid(1, len(published.DISCOUNTED), (canvas.COLUMN / 2, 1.55))
    places = np.arange(len(comparison.splits))
    for panel, metric in zip(axes[0], published.DISCOUNTED, strict=True):
        for index, method in enumerate(methods):
            means = [method.mean(split, metric) or Estimate(np.nan) for split in comparison.splits]
            heights = [mean.value for mean in means]
            style = {"color": canvas.line_style(method.style)["color"], "hatch": 2 * index * "/"}
            errors = [mean.deviation or 0 for mean in means]
            panel.bar(places + (index - 1) / 4, heights, 1 / 4, yerr=errors, label=method.runs[0].paper_name, **style)
        panel.set(xticks=places, xticklabels=map(_split_name, comparison.splits), title=published.spelt(metric))
    caption = f"Discounted recall of 2D-TAN alone, with TCA, and with CAF too{_spread(methods)}"
    yield Drawing("transfer", caption, canvas.with_legend(figure), "Figure 2 of the supplement")


def _draw_density(panel: Any, moments: Float[np.ndarray, "moments 2"]) -> None:
    moments = moments[moments[:, 1] > moments[:, 0]]
    if len(moments):
        density = positions.position_density(moments)
        image = np.where(np.tri(len(density)), density.T / density.max(), np.nan)
        drawn = panel.imshow(image, origin="lower", extent=(0, 1, 0, 1), cmap="Blues", vmin=0, vmax=1)
        drawn.set_cmap(drawn.cmap.with_extremes(bad="white"))  # Some viewers fringe what is transparent.
    panel.set(xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    panel.xaxis.set_major_formatter("{x:g}")
    panel.yaxis.set_major_formatter("{x:g}")


def _densities(comparison: Comparison) -> Iterator[Drawing]:
    """A row for each split: the training moments if known, the true ones and the predicted ones."""
    stems = [re.sub(r"\W+", "_", method.label).strip("_")[:100].lower() for method in comparison.methods]
    for number, (method, stem) in enumerate(zip(comparison.methods, stems, strict=True), 1):
        results = {split: own for split in comparison.splits if (own := dict(comparison.placed(split)).get(method))}
        is_wanted = method is comparison.reference or method.is_named or not method.runs
        if not (results and is_wanted) or method.rules.corpus:
            continue
        prior = {"train": every_moment(method.train)[0]} if have_positions(method.train) else {}
        side = canvas.COLUMN / (len(prior) + 2)
        cell = (side, side + 1.0 / len(results) + 0.15)
        figure, axes = canvas.grid(len(results), len(prior) + 2, cell, sharex=True, sharey=True)
        for row, (split, result) in zip(axes, results.items(), strict=True):
            predicted = np.clip(result.best_spans / [[query.duration] for query in result.queries], 0, 1)
            panels = prior | {f"{_split_name(split)}\ntruth": every_moment(result.queries)[0]}
            panels[f"{_split_name(split)}\npredicted"] = predicted.reshape(-1, 2)
            for panel, (title, moments) in zip(row, panels.items(), strict=True):
                _draw_density(panel, moments)
                panel.set_title(title)
            row[0].set_ylabel("end")
        for panel in axes[-1]:
            panel.set_xlabel("start")
        scale = "density, as a share of the panel's peak"
        figure.colorbar(axes[0, -2].images[0], ax=axes, label=scale, location="bottom", shrink=0.6, aspect=35)
        figure.supxlabel(canvas.literal(f"predicted by {method.label}", 60), fontsize="medium")
        name = f"densities_{stem}_{number}" if stems.count(stem) > 1 else f"densities_{stem}"
        caption = f"Starts and ends of the true moments and of those from {method.label}, as shares of the video"
        yield Drawing(name, caption, figure, "Figure 1 of the supplement")


def _draw_case(part: Any, query: Query, answers: Mapping[Method, Any], train: Sequence[Query]) -> None:
    """Each method's answer as a bar under the truth, and both as marks on the training density."""
    timeline, density = part.subplots(1, 2, width_ratios=[2.4, 1])
    part.suptitle(canvas.literal(f"Query {query.qid}: “{query.sentence}”", 62), fontsize=7)
    truth = np.array(query.windows)
    names = ["Ground truth", *(method.label for method in answers)]
    styles = [{"color": canvas.TRUTH, "marker": "P", "markersize": 7}, *(canvas.line_style(m.style) for m in answers)]
    timeline.set(xlim=(0, query.duration), ylim=(len(names) - 0.65, -0.8), yticks=[])
    timeline.xaxis.set_major_formatter("{x:g} s")
    _draw_density(density, every_moment(train)[0] if have_positions(train) else np.empty((0, 2)))
    density.set(xlim=(0, 1), ylim=(0, 1), aspect=1, xlabel="start", ylabel="end")
    for row, spans in enumerate([truth, *(answer[None] for answer in answers.values())]):
        start, end = spans.clip(0, query.duration).T
        timeline.barh(row, end - start, 0.3, start, color=styles[row]["color"])
        times = "no answer" if np.isnan(spans).any() else f"{start.min():.1f}–{end.max():.1f} s"
        name = names[row] if len(names[row]) < LONGEST_NAME else f"…{names[row][-LONGEST_NAME:]}"  # Labels differ late.
        timeline.text(0.01 * query.duration, row - 0.22, canvas.literal(f"{name}: {times}"), size=5.5, in_layout=False)
        mark = styles[row] | {"linestyle": "", "markerfacecolor": None}
        density.plot(start / query.duration, end / query.duration, mec="black", mew=0.4, clip_on=False, **mark)


def case_queries(comparison: Comparison, split: str) -> tuple[list[Method], Sequence[Query]]:
    """The methods that have the same queries, with the reference first, and those queries if they can be drawn."""
    results = sorted(comparison.placed(split), key=lambda pair: pair[0] is not comparison.reference)
    queries = results[0][1].queries if results and not comparison.reference.rules.corpus else []
    methods = [method for method, own in results if contents(own.queries) == contents(queries)]
    return methods[:MOST_ANSWERS], queries


def cases(comparison: Comparison, query_ids: Sequence[str]) -> Iterator[Drawing]:
    """Chosen queries, or else typical ones, which no one picked."""
    for split in comparison.splits:
        shown, queries = case_queries(comparison, split)
        if not queries:
            continue
        first = shown[0]
        rows = [row for row, query in enumerate(queries) if str(query.qid) in query_ids]
        caption = f"Queries of {as_printed(split)}"
        if not query_ids:
            order = np.argsort(-first.splits[split].seeds[0].scores["mIoU"][: len(queries)], kind="stable")
            rows = list(dict.fromkeys(order[[len(order) // 4, 3 * len(order) // 4]]))
            caption += f" at the upper and lower quartile of the IoU of {first.label}"
        if not rows:
            continue
        height = max(0.75 + 0.2 * (len(shown) + 1), 1.45)
        figure = canvas.Figure(figsize=(canvas.COLUMN, height * len(rows) + 0.15), layout="constrained")
        for row, part in zip(rows, figure.subfigures(len(rows), squeeze=False)[:, 0], strict=True):
            answers = {method: method.splits[split].best_spans[0, row] for method in shown}
            _draw_case(part, queries[row], answers, first.train)
        caption += ", with the answer of each method's first seed"
        caption += ", beside the density of the training moments" if have_positions(first.train) else ""
        yield Drawing(f"cases_{split}", caption, figure, "Figure 6")


def tca_pictures(examples: Sequence[Mapping[str, Any]]) -> Iterator[Drawing]:
    """Each training video before and after its edit, with its label as a bar above it."""
    if not examples:
        return
    figure, axes = canvas.grid(2 * len(examples), 1, (canvas.COLUMN, 0.8), sharex=True)
    for pair, example in zip(axes.reshape(-1, 2), examples, strict=True):
        limit = max(np.abs(tokens).max() for tokens in example["tokens"]) or 1
        views = zip(pair, ("factual", "counter-\nfactual"), example["tokens"], example["moments"], strict=True)
        for panel, name, tokens, (start, end) in views:
            panel.imshow(np.transpose(tokens), aspect="auto", extent=(0, 1, 0, 1), vmin=-limit, vmax=limit)
            panel.barh(1.15, end - start, 0.18, start, color="black")
            panel.set(ylabel=name, yticks=[], xlim=(0, 1), ylim=(0, 1.3))
        start, end = example["moments"][0]
        kind = example.get("kind", "long" if end - start >= LONG_EVENT else "short")
        where = " (an excerpt)" if example.get("is_excerpt") else ""
        pair[0].set_title(canvas.literal(f"A {kind} event{where}: “{example['query']}”", 54))
    axes[-1, 0].set_xlabel("share of the video")
    caption = "The main feature components of training videos before and after TCA, each under a bar for its label"
    yield Drawing("tca", caption, figure, "Figure 3")


def _learning_curves(comparison: Comparison) -> Iterator[Drawing]:
    methods = [method for method in comparison.methods if method.runs]
    if not methods:
        return
    figure, axes = canvas.grid(2, 1, PANEL, sharex=True)
    score = "mAP" if all(method.runs[0].settings.train.select == "mAP" for method in methods) else "mIoU"
    for panel, (split, name) in zip(axes[:, 0], (("train", "loss"), ("val", score)), strict=True):
        for method in methods:
            by_epoch = collections.defaultdict(list)
            for run in method.runs:
                with contextlib.suppress(*UNREADABLE):  # A run whose log is damaged has no curve.
                    records = [record for record in run.folder.log() if record["split"] == split]
                    epochs = np.ceil([r["epoch"] for r in records])
                    values = np.array([r[name] for r in records])
                    for epoch in np.unique(epochs):
                        by_epoch[epoch].append(float(values[epochs == epoch].mean()))
            points = {e: Estimate.over_seeds(seeds) for e, seeds in by_epoch.items() if np.isfinite(seeds).all()}
            _line(panel, points, method.label, method.style)
        panel.set_ylabel(f"{split} {name}")
    axes[-1, 0].set_xlabel("epoch")
    axes[-1, 0].xaxis.get_major_locator().set_params(integer=True)
    yield Drawing("learning", f"Learning curves{_spread(methods)}", canvas.with_legend(figure))


def _scores_by_position(comparison: Comparison) -> Iterator[Drawing]:
    splits = [split for split in comparison.splits if comparison.placed(split)]
    if not splits:
        return
    figure, axes = canvas.grid(len(splits), 2, (canvas.COLUMN / 2, 1.35 + 0.4 / len(splits)), sharex=True, sharey=True)
    for row, split in zip(axes, splits, strict=True):
        for method, result in comparison.placed(split):
            moments, owner = every_moment(result.queries)
            start, end = moments.T
            hits = result.per_query[metrics.HEADLINE][owner]
            shares = 1 / np.bincount(owner)[owner]  # A query's moments share its weight.
            for panel, values in zip(row, ((start + end) / 2, end - start), strict=True):
                bins = np.minimum((values * BINS).astype(int), BINS - 1)
                full = [n for n in range(BINS) if (bins == n).sum() >= FEWEST_IN_A_BIN]
                points = {(n + 0.5) / BINS: Estimate(np.average(hits, weights=shares * (bins == n))) for n in full}
                _line(panel, points, method.label, method.style)
                for n in set(range(BINS)).difference(full):
                    panel.axvspan(n / BINS, (n + 1) / BINS, color="0.9", linewidth=0, label=TOO_FEW)
                panel.set(title=_split_name(split), xlim=(0, 1), ylim=(-3, 103))
                panel.xaxis.set_major_formatter("{x:g}")
        row[0].set_ylabel(as_printed(metrics.HEADLINE))
    for panel, name in zip(axes[-1], ("midpoint", "length"), strict=True):
        panel.set_xlabel(f"true {name} / duration")
    if any(panel.lines for panel in axes.flat):
        yield Drawing("by_position", "Scores by the true moment's position and length", canvas.with_legend(figure))
