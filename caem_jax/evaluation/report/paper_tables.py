"""The paper's tables, in its own columns and words, with our rows above the figures that it prints."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from caem_jax import metrics
from caem_jax.evaluation import published
from caem_jax.evaluation.published import DISCOUNTED, RECALL, Column, paper_columns, paper_name, published_rows
from caem_jax.evaluation.report.comparison import Comparison
from caem_jax.evaluation.report.methods import Method
from caem_jax.evaluation.report.runs import PARTS
from caem_jax.evaluation.tables import Cell, Estimate, Table, with_best_marked

# The title of each table, and the parts that each of its rows lacks.
ABLATIONS = {
    "modules": ("Ablation of the modules", ("TCA CAF", "CAF L_cl L_mlm", "CAF", "L_cl L_mlm", "")),
    "objectives": ("Ablation of the training objectives", ("L_cl L_mlm L_rlm", "L_cl L_mlm", "L_cl", "L_mlm", "")),
}
_TICKED = {"modules": ("SCL", "TCA", "CAF"), "objectives": ("L_rlm", "L_mlm", "L_cl")}
_MOST_RIVALS = 4  # With more rows of ours, a report is about some other study.
_PROPOSAL_FREE = ("VSLNet", "VSLNet + BSSARD", "VSLNet + TCA + CAF", "CAEM")


def paper_tables(comparison: Comparison) -> Iterator[Table]:
    """Those for which the methods have runs and splits."""
    benchmark = comparison.benchmark
    if comparison.reference.rules.corpus or not set(published.paper_splits(benchmark)) & set(comparison.splits):
        return
    for name in ABLATIONS:
        yield from _ablation(comparison, name)
    yield from _proposal_free(comparison)
    yield from _state_of_the_art(comparison, "paper_discounted", "Discounted recall beside the paper's", DISCOUNTED)
    yield from _state_of_the_art(comparison, "paper_recall", "Recall beside the paper's", RECALL)


def _cells(method: Method, columns: Sequence[Column]) -> list[Cell]:
    return [method.mean(split, metric, digits=2) or "" for split, metric in columns]


def _columns(comparison: Comparison, names: Sequence[str]) -> list[Column]:
    return [column for column in paper_columns(comparison.benchmark, names) if column[0] in comparison.splits]


def _table(
    comparison: Comparison,
    name: str,
    subject: str,
    leading: Sequence[str],
    columns: Sequence[Column],
    ours: list[list[Cell]],
    papers: list[list[Cell]],
) -> Table:
    """Each block has a best of its own, since the two seldom share their features and queries."""
    header = ["Source", *leading, *published.paper_header(columns)]
    scores = range(1 + len(leading), len(header))
    rows = with_best_marked([["measured", *row] for row in ours], scores)
    rows += with_best_marked([["the paper", *row] for row in papers], scores)
    legend = [published.provenance(comparison.benchmark)] if papers else []
    return comparison.table(name, subject, header, rows, legend, is_main=True)


def _state_of_the_art(comparison: Comparison, name: str, subject: str, names: Sequence[str]) -> Iterator[Table]:
    """Tables 1 to 3, with the paper's row for any ablation of ours too."""
    columns = _columns(comparison, names)
    known = [method.runs[0].paper_name for method in comparison.trained]
    papers: list[list[Cell]] = [
        [row.method, row.venue, row.features, *row.cells(columns)]
        for row in published_rows(comparison.benchmark).values()
        if (row.venue or row.method in known) and any(row.cells(columns))
    ]
    ours: list[list[Cell]] = []
    for method in comparison.methods:
        first: list[Cell] = [method.label, "", method.features]
        if method.runs and not method.is_named and known.count(method.runs[0].paper_name) == 1:
            first[:2] = [method.runs[0].paper_name, method.runs[0].settings.name]
        ours.append(first + _cells(method, columns))
    if papers:
        table = _table(comparison, name, subject, ("Method", "Venue or config", "features"), columns, ours, papers)
        yield table._replace(is_main=len(ours) <= _MOST_RIVALS)


def without(full: Method, parts: Sequence[str], methods: Sequence[Method]) -> Method | None:
    """The method that differs from `full` in nothing but that it lacks these parts."""
    keys = [key for key, part in PARTS.items() if part in parts]
    alike = (method for method in methods if method.runs[0].identity(*keys) == full.runs[0].identity(*keys))
    return next((method for method in alike if set(parts) <= set(method.runs[0].parts_off)), None)


def _full_methods(comparison: Comparison) -> list[Method]:
    return [method for method in comparison.trained if not method.runs[0].parts_off]


def _ablation(comparison: Comparison, name: str) -> Iterator[Table]:
    """Tables 4 and 5, and 2 and 3 of the supplement. Other studies share up to three of their rows."""
    subject, lacking = ABLATIONS[name]
    arms = [parts.split() for parts in lacking]
    studies = [[without(full, parts, comparison.trained) for parts in arms] for full in _full_methods(comparison)]
    study = min(studies, key=lambda methods: methods.count(None), default=[])
    if sum(method is not None for method in study) < len(arms) - 1:
        return
    columns = _columns(comparison, ("dR@1,IoU=0.3", *DISCOUNTED))
    printed = published_rows(comparison.benchmark)
    ours: list[list[Cell]] = []
    papers: list[list[Cell]] = []
    for parts, method in zip(arms, study, strict=True):
        off = [*parts, *published.joined_parts(parts).split(" / ")]
        ticks: list[Cell] = ["✗" if part in off else "✓" for part in _TICKED[name]]
        if method:
            ours.append(ticks + _cells(method, columns))
        if (row := printed.get(paper_name("CAEM", parts))) and any(row.cells(columns)):
            papers.append(ticks + row.cells(columns))
    table = _table(comparison, name, subject, _TICKED[name], columns, ours, papers)
    full = next(filter(None, reversed(study)))
    yield table._replace(notes=[f"The measured rows are of {full.runs[0].settings.name}.", *table.notes])


def transferred(comparison: Comparison, network: str) -> list[Method]:
    """Another network alone, with TCA, and with CAF too, if all three were run."""
    for full in _full_methods(comparison):
        steps = [without(full, parts, comparison.trained) for parts in (["TCA", "CAF"], ["CAF"], [])]
        if full.runs[0].paper_name == paper_name(network, []) and all(steps):
            return list(filter(None, steps))
    return []


def _proposal_free(comparison: Comparison) -> Iterator[Table]:
    """Table 4 of the supplement."""
    shifted = published.paper_splits(comparison.benchmark)[1]
    columns = [column for column in _columns(comparison, RECALL) if column[0] == shifted]
    methods = transferred(comparison, "VSLNet")
    if methods and columns:
        methods += [method for method in comparison.trained if method.runs[0].paper_name == "CAEM"][:1]
        printed = published_rows(comparison.benchmark)
        ours = [[method.runs[0].paper_name, *_cells(method, columns)] for method in methods]
        papers = [[name, *printed[name].cells(columns)] for name in _PROPOSAL_FREE if name in printed]
        yield _table(
            comparison, "transfer", "TCA and CAF on the proposal-free VSLNet", ["Method"], columns, ours, papers
        )


def analysed_metric(methods: Sequence[Method]) -> str:
    """That of the paper's figures, unless a run's own thresholds leave it out."""
    scored = (scores for method in methods for run in method.runs for scores in run.metrics.splits.values())
    return DISCOUNTED[0] if all(DISCOUNTED[0] in scores for scores in scored) else metrics.HEADLINE


class LambdaStudy(NamedTuple):
    """Figure 5: by split and λ, the gain over the run without CAF, or the score itself where there is no such run."""

    method: Method
    subject: str
    metric: str
    is_gain: bool
    curves: dict[str, dict[float, Estimate]]


def lambda_study(comparison: Comparison) -> LambdaStudy | None:
    swept = [method for method in comparison.trained if all(run.metrics.by_lambda for run in method.runs)]
    if not swept:
        return None
    pairs = [(method, without(method, ["CAF"], comparison.trained)) for method in swept]
    method, partner = min(pairs, key=lambda pair: pair[1] is None)
    metric = analysed_metric(comparison.trained)
    curves: dict[str, dict[float, Estimate]] = {}
    for split in (*comparison.splits, "val"):
        # Both sides are as stored, since the other values of λ left no predictions to score afresh.
        base = partner and Estimate.of_metric([run.metrics.splits.get(split, {}) for run in partner.runs], metric)
        for weight in method.runs[0].metrics.by_lambda.get(split, ()):
            seeds = [run.metrics.by_lambda.get(split, {}).get(weight, {}) for run in method.runs]
            if (score := Estimate.of_metric(seeds, metric)) and (base or not partner):
                curves.setdefault(split, {})[weight] = score.less(base) if base else score
    subject = f"{published.spelt(metric)} of {method.label if method.is_named else method.runs[0].paper_name}"
    if partner:
        subject = f"Gain in {subject} over {partner.label if partner.is_named else partner.runs[0].paper_name}"
    return LambdaStudy(method, f"{subject} by the balance factor λ", metric, bool(partner), curves) if curves else None


def lambda_table(comparison: Comparison) -> Iterator[Table]:
    if study := lambda_study(comparison):
        curves = study.curves.values()
        weights = dict.fromkeys(weight for curve in curves for weight in curve)
        rows: list[list[Cell]] = [[f"{weight:g}", *(curve.get(weight, "") for curve in curves)] for weight in weights]
        notes = ["λ needs no retraining. Choose it on val only."]
        yield comparison.table("lambda", study.subject, ["λ", *study.curves], rows, (), notes, study.is_gain)
