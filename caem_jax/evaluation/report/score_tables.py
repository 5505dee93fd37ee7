"""The tables of any benchmark: scores, intervals, paired differences, further tasks and the audit."""

import re
from collections.abc import Iterator, Sequence

from caem_jax import metrics
from caem_jax.evaluation.answers import AFTER_REJECTION
from caem_jax.evaluation.audit import Audit, audit_rows
from caem_jax.evaluation.report.comparison import Comparison, metric_names
from caem_jax.evaluation.report.methods import Method, contents, have_positions
from caem_jax.evaluation.tables import Cell, Estimate, Table, as_printed, with_best_marked

COLUMNS = ("R@1,IoU=0.5", "R@1,IoU=0.7", "dR@1,IoU=0.3", "dR@1,IoU=0.5", "dR@1,IoU=0.7", "mIoU")
PAIRED = ("R@1,IoU=0.5", "dR@1,IoU=0.5", "mIoU")
COMPACT = ("R@1,IoU=0.5", "R@1,IoU=0.7", "mIoU")
BY_MAP = ("R@1,IoU=0.5", "R@1,IoU=0.7", "mAP@0.5", "mAP@0.75", "mAP")  # where many queries have several moments
# The tables of further tasks, by name: what they show, and which metrics.
TASKS = {
    "highlights": ("Highlight detection", r"highlight "),
    "rejection": ("Rejection of absent queries", rf"(false_)?rejection|{metrics.PRESENCE}|.*=0\.5{AFTER_REJECTION}"),
    "videos": ("Retrieval of videos", r"video R@"),
}
_AUDITED = {
    metrics.HEADLINE: metrics.HEADLINE,
    "common": "common",
    "rare": "rare",
    "balanced_recall": "balanced",
    "prior_overlap": "overlap with the prior",
    "on_fixed_window": "on the fixed window",
}


def score_tables(comparison: Comparison, columns: Sequence[str]) -> Iterator[Table]:
    """With the user's `columns`, or else each with its usual ones."""
    methods = comparison.methods
    compact = columns or _usual_columns(methods, COMPACT)
    yield _scores(comparison, columns or _usual_columns(methods, COLUMNS))
    yield _compact(comparison, "compact", "Results", methods, compact)
    yield _intervals(comparison, "intervals", "Results", methods, compact)
    if len(methods) > 1:
        yield _paired(comparison, columns or _usual_columns(methods, PAIRED))
    for task, (subject, _) in TASKS.items():
        if own := task_columns(methods, task):
            able = [method for method in methods if task_columns([method], task)]
            yield _compact(comparison, task, subject, able, own)
            yield _intervals(comparison, f"{task}_intervals", subject, able, own)
    audit = _audit(comparison)
    if audit.rows and not comparison.reference.rules.corpus:  # Blind baselines are told the video.
        yield audit


def _usual_columns(methods: Sequence[Method], usual: Sequence[str]) -> list[str]:
    queries = [query for result in methods[0].splits.values() for query in result.queries]
    if "mAP" in metric_names(methods) and sum(len(query.windows) > 1 for query in queries) > len(queries) / 10:
        usual = [name for name in BY_MAP if usual != PAIRED or "mAP@" not in name]  # Differences are too wide for all.
    return methods[0].rules.columns(usual)


def task_columns(methods: Sequence[Method], task: str) -> list[str]:
    """None unless a row was scored on it. Every run has a presence AUROC, which alone is no such score."""
    names = [name for name in metric_names(methods) if re.match(TASKS[task][1], name)]
    parted = {name.partition(",")[0] for name in names if "," in name}  # Sets of absent queries stand for their sum.
    return [] if names == [metrics.PRESENCE] else [name for name in names if name not in parted]


def _figures(scores: metrics.Scores, columns: Sequence[str]) -> list[Cell]:
    return [Estimate(scores[metric]) if metric in scores else "" for metric in columns]


def _best_marked(rows: list[list[Cell]], first: int, columns: Sequence[str]) -> list[list[Cell]]:
    lowest = [place for place, name in enumerate(columns, first) if name == "false_rejection"]
    return with_best_marked(rows, range(first, first + len(columns)), lowest)


def _computation_notes(methods: Sequence[Method]) -> list[str]:
    labels: dict[str, dict[str, None]] = {}
    for label, own in ((method.label, run.metrics) for method in methods for run in method.runs):
        if own.precision and own.placement:
            values = f"{own.precision.dtype} values, products in {own.precision.products}"
            labels.setdefault(f"{values} and data on the {own.placement}, on {own.devices}", {})[label] = None
    return [
        f"Trained with {way}" + ("." if len(own) == len(methods) else f": {'; '.join(own)}.")
        for way, own in labels.items()
    ]


def _scores(comparison: Comparison, columns: Sequence[str]) -> Table:
    rows: list[list[Cell]] = []
    for split in comparison.splits:
        measured: list[list[Cell]] = []
        untrained: dict[str, list[Cell]] = {}
        for method, result in comparison.results(split):
            means = (comparison.marked_mean(method, split, metric) for metric in columns)
            counts = [f"{result.scores[0]['n']:.0f}", str(len(result.scores))]
            measured.append([split, method.label, method.features, *counts, *means, method.discount(split) or ""])
            baselines = [("zero-shot", method.features, result.zero_shot)] if result.zero_shot else []
            for label, seen, scores in baselines + [(label, "none", own) for label, own in result.blind.items()]:
                row = [split, label, seen, counts[0], "", *_figures(scores, columns), ""]
                untrained.setdefault(" ".join(map(str, row)), row)
        rows += _best_marked([*measured, *untrained.values()], 5, columns)
    ratio = f"The discount ratio is (IID - OOD) / IID of {as_printed(metrics.HEADLINE)}."
    legend = [ratio] if any(row[-1] for row in rows) else []
    header = ["split", "method", "features", "queries", "seeds", *columns, "discount ratio"]
    return comparison.table(
        "scores", "Scores and baselines", header, rows, legend, _computation_notes(comparison.methods)
    )


def _compact(comparison: Comparison, name: str, subject: str, methods: list[Method], columns: Sequence[str]) -> Table:
    """One row for each method, and the splits side by side, as a paper prints them."""
    places = [(split, metric) for split in comparison.splits for metric in columns]
    rows: list[list[Cell]] = [
        [method.label, *(comparison.marked_mean(method, *place) for place in places)] for method in methods
    ]
    rows = _best_marked(rows, 1, [metric for _, metric in places])
    notes = [
        f"{split} has {' or '.join(map(str, counts))} queries, so its rows do not all compare."
        for split in comparison.splits
        if len(counts := comparison.counts(split)) > 1
    ]
    header = ["method", *(f"{split}\n{metric}" for split, metric in places)]
    return comparison.table(name, subject, header, rows, (), notes, is_main=True)


def _with_interval(outcomes: metrics.Outcomes, metric: str, is_difference: bool = False) -> Cell:
    if metric not in outcomes.means:
        return ""
    return Estimate(outcomes.means[metric], interval=outcomes.intervals[metric], is_difference=is_difference)


def _intervals(comparison: Comparison, name: str, subject: str, methods: list[Method], columns: Sequence[str]) -> Table:
    rows: list[list[Cell]] = []
    for split in comparison.splits:
        for method, result in comparison.results(split):
            if result.seeds and method in methods:
                seeds = [{n: seed.scores[n] for n in (*columns, "mIoU") if n in seed.scores} for seed in result.seeds]
                outcomes = metrics.bootstrap(seeds, [query.video for query in (*result.queries, *result.absent)])
                rows.append([split, method.label, *(_with_interval(outcomes, metric) for metric in columns)])
    legend = ["Brackets hold 95% intervals, from resampling the videos and any seeds."]
    header = ["split", "method", *columns]
    return comparison.table(name, f"{subject} with intervals", header, rows, legend)


def _paired(comparison: Comparison, columns: Sequence[str]) -> Table:
    rows: list[list[Cell]] = []
    notes = [
        "A method with one seed shows nothing of how its seeds differ. No p-value is corrected for the other rows.",
        "† and ‡ follow p, which is a little stricter: an interval may just exclude 0 while p is just above 0.05.",
    ]
    for (split, method), outcomes in comparison.differences.items():
        if not outcomes:
            notes.append(f"{method.label} has other queries in {split}, so it is not paired there.")
            continue
        rows.append([split, method.label])
        for metric in columns:
            difference = _with_interval(outcomes, metric, is_difference=True)
            rows[-1] += [difference, difference and metrics.p_text(outcomes.p_values[metric])]
    legend = ["The 95% intervals and two-sided p-values resample both videos and seeds."]
    header = ["split", "method", *(name for metric in columns for name in (f"{metric}\ndifference", f"{metric}\np"))]
    table = comparison.table("paired", f"Differences from {comparison.reference_name}", header, rows, legend, notes)
    return table._replace(title=f"Differences from {comparison.reference.label}")


def _audit(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = []
    for split in comparison.splits:
        alike: dict[tuple[object, ...], list[Method]] = {}
        for method, result in comparison.placed(split):
            if have_positions(method.train):
                alike.setdefault((len(method.train), *contents(result.queries)), []).append(method)
        for members in alike.values():
            audit = Audit(members[0].train, members[0].splits[split].queries, members[0].rules)
            audited = []
            for method in members:
                result = method.splits[split]
                scores = result.per_query
                audited.append((method.label, metrics.summarise(scores) | audit.of(scores, result.best_spans)))
            audited += audit_rows(audit.context()).items()
            rows += [[split, label, *_figures(scores, list(_AUDITED))] for label, scores in audited]
    legend = (
        f"Common and rare are {as_printed(metrics.HEADLINE)} on the thirds of the queries whose positions are most and "
        "least common in training, and balanced weighs each query by its rarity. The last two columns say how far "
        "positions overlap those of training, and how many moments hit the best fixed window."
    )
    note = "Where one of those two exceeds that of the true moments, a method leans on the prior."
    return comparison.table("audit", "Bias audit", ["split", "method", *_AUDITED.values()], rows, [legend], [note])
