"""The report's tables for one benchmark: scores, a compact form of them, paired differences, the audit and λ."""

import re
from collections.abc import Sequence

from caem_jax import metrics
from caem_jax.config.settings import Settings
from caem_jax.errors import CaemError
from caem_jax.evaluation.audit import Audit, blind_label
from caem_jax.evaluation.report.runs import Group, Method, feature_name, parts_off
from caem_jax.evaluation.report.tables import Cell, Estimate, Table, with_best_marked
from caem_jax.readers.annotations import Query

COLUMNS = ("R@1,IoU=0.5", "R@1,IoU=0.7", "dR@1,IoU=0.3", "dR@1,IoU=0.5", "dR@1,IoU=0.7", "mIoU")
PAIRED = ("R@1,IoU=0.5", "dR@1,IoU=0.5", "mIoU")
COMPACT = ("R@1,IoU=0.5", "R@1,IoU=0.7", "mIoU")
_AUDITED = {
    "common": "common",
    "rare": "rare",
    "balanced_recall": "balanced",
    "prior_overlap": "overlap with the prior",
    "on_fixed_window": "on the fixed window",
}


def splits_of(groups: Sequence[Method], only: Sequence[str] = ()) -> list[str]:
    found = list(dict.fromkeys(split for group in groups for split in group.splits))
    return [split for split in only if split in found] if only else found


def chosen_columns(asked: Sequence[str], groups: Sequence[Method]) -> list[str]:
    """Each is a metric's name, or its short form, such as R1@0.5 for R@1,IoU=0.5."""
    known = [name for group in groups for split in group.splits for name in group.metric_names(split)]
    names = [re.sub(r"^(d?R)@?(\d+)@", r"\1@\2,IoU=", name.strip()) for name in asked]
    if unknown := [name for name in names if name not in known]:
        raise CaemError(
            f"No row has the metric {unknown[0]!r}. Choose --columns among {' '.join(dict.fromkeys(known))}."
        )
    return names


def _notes(groups: Sequence[Method]) -> list[str]:
    notes = []
    if names := dict.fromkeys(feature_name(group.features) for group in groups if group.features):
        notes.append(f"Features: {' and '.join(names)}.")
    if unknown := [group.label for group in groups if not group.features]:
        notes.append(f"The features of {', '.join(unknown)} are not known.")
    of_runs = [group.notes for group in groups if isinstance(group, Group)]
    for group in groups:
        for note in group.notes:
            needs_label = isinstance(group, Group) and not all(note in others for others in of_runs)
            notes.append(f"{group.label}: {note}" if needs_label else note)
    return list(dict.fromkeys(notes))


def _computation_notes(groups: Sequence[Method]) -> list[str]:
    labels: dict[str, list[str]] = {}
    for group in groups:
        for way in group.computed_with:
            labels.setdefault(way, []).append(group.label)
    return [
        f"Trained with {way}" + ("." if len(own) == len(groups) else f": {'; '.join(own)}.")
        for way, own in labels.items()
    ]


def _mean(group: Method, split: str, metric: str) -> Cell:
    scores = group.scores(split, metric) if split in group.splits else []
    return Estimate.over_seeds(scores) if scores else ""


def _figure(scores: dict[str, float], metric: str) -> Cell:
    return Estimate(scores[metric]) if metric in scores else ""


def _count(group: Method, split: str) -> str:
    return str(group.scores(split, "n")[0])


def score_table(
    benchmark: str, groups: Sequence[Method], columns: Sequence[str] = COLUMNS, splits: Sequence[str] = ()
) -> Table:
    rows: list[list[Cell]] = []
    published = paper_rows([group.settings for group in groups if isinstance(group, Group)])
    for split in splits_of(groups, splits):
        measured: list[list[Cell]] = []
        untrained: list[list[Cell]] = []
        for group in (group for group in groups if split in group.splits):
            count = _count(group, split)
            seeds = str(len(group.scores(split, "n")))
            start = [split, group.label, group.features.get("name", "unknown"), count, seeds]
            measured.append([*start, *(_mean(group, split, m) for m in columns), group.discount(split) or ""])
            for label, scores in group.baselines(split).items():
                features = "none" if label.startswith("blind") else start[2]
                row: list[Cell] = [split, label, features, count, "", *(_figure(scores, m) for m in columns), ""]
                if list(map(str, row)) not in [list(map(str, other)) for other in untrained]:
                    untrained.append(row)
        rows += with_best_marked(measured + untrained, range(5, 5 + len(columns)))
        for name, figures in published.items():
            cells: list[Cell] = [
                Estimate(figures[split, m], digits=2) if (split, m) in figures else "" for m in columns
            ]
            if any(cells):
                rows.append([split, f"the paper's figure: {name}", FEATURES, "", "", *cells, ""])
    notes = [
        "Percent; mean ± standard deviation over seeds. The best measured score is bold. "
        f"The discount ratio is (IID - OOD) / IID of {metrics.HEADLINE}."
    ]
    if published:
        notes.append("The paper's figures are copied from it, and rest on its features and the whole data set.")
    notes += _computation_notes(groups)
    header = ["split", "method", "features", "queries", "seeds", *columns, "discount ratio"]
    return Table(f"{benchmark}_scores", f"Scores on {benchmark}", header, rows, notes + _notes(groups))


def compact_table(
    benchmark: str, groups: Sequence[Method], columns: Sequence[str] = COMPACT, splits: Sequence[str] = ()
) -> Table:
    """One row for each method, and the splits side by side, as a paper prints them."""
    splits = splits_of(groups, splits)
    places = [(split, metric) for split in splits for metric in columns]
    rows: list[list[Cell]] = [[group.label, *(_mean(group, *place) for place in places)] for group in groups]
    notes = ["Percent; mean ± standard deviation over seeds. The best is bold."]
    for split in splits:
        counts = dict.fromkeys(_count(group, split) for group in groups if split in group.splits)
        rivals = ", so its rows do not all compare" if len(counts) > 1 else ""
        notes.append(f"{split} has {' or '.join(counts)} queries{rivals}.")
    seeds = sorted({len(group.scores(split, "n")) for group in groups for split in splits if split in group.splits})
    notes.append(f"Seeds in a row: {' or '.join(map(str, seeds))}.")
    header = ["method", *(f"{split}\n{metric}" for split, metric in places)]
    rows = with_best_marked(rows, range(1, len(header)))
    return Table(f"{benchmark}_compact", f"Scores on {benchmark}, by method", header, rows, notes + _notes(groups))


def _moments(queries: Sequence[Query]) -> list[object]:
    """What two lists of queries must share to be paired, whatever their ids."""
    return [(query.video, query.sentence, query.windows) for query in queries]


def paired_table(
    benchmark: str,
    groups: Sequence[Method],
    reference: Method,
    columns: Sequence[str] = PAIRED,
    splits: Sequence[str] = (),
) -> Table:
    rows: list[list[Cell]] = []
    notes = [
        "The 95% intervals and two-sided p-values resample both videos and seeds. A method with one seed shows nothing "
        "of how its seeds differ, and p-values are not corrected for the number of rows."
    ]
    for split in splits_of([reference], splits):
        queries = reference.queries(split)
        for group in (group for group in groups if queries and group is not reference and split in group.splits):
            if _moments(group.queries(split)) != _moments(queries):
                notes.append(f"{group.label} has other queries in {split}, so it is not paired there.")
                continue
            ours, theirs = (
                [{name: seed[name] for name in (*columns, "mIoU") if name in seed} for seed in each.seed_scores(split)]
                for each in (group, reference)
            )
            outcomes = metrics.compare(ours, theirs, [query.video for query in queries])
            rows.append([split, group.label])
            for found in map(outcomes.get, columns):
                rows[-1] += (
                    [Estimate(found.value, interval=found.interval), metrics.p_text(found.p_value)]
                    if found
                    else ["", ""]
                )
    header = ["split", "method", *(name for metric in columns for name in (f"{metric}\ndifference", f"{metric}\np"))]
    return Table(f"{benchmark}_paired", f"Difference from {reference.label}", header, rows, notes + _notes(groups))


def audit_table(benchmark: str, groups: Sequence[Method], splits: Sequence[str] = ()) -> Table:
    rows: list[list[Cell]] = []

    def add(split: str, label: str, scores: dict[str, float]) -> None:
        rows.append([split, label, *(_figure(scores, key) for key in (metrics.HEADLINE, *_AUDITED))])

    for split in splits_of(groups, splits):
        alike: dict[tuple[object, ...], list[Method]] = {}
        for group in groups:
            if split in group.splits and group.has_positions(split) and group.has_positions("train"):
                alike.setdefault((len(group.queries("train")), *_moments(group.queries(split))), []).append(group)
        for members in alike.values():
            audit = Audit(members[0].queries("train"), members[0].queries(split))
            for group in members:
                scores = group.per_query(split)
                add(split, group.label, metrics.summarise(scores) | audit.of(scores, group.seed_spans(split)))
            context = audit.context()
            for name, blind in context["baselines"].items():
                add(split, blind_label(name, blind["window"]), blind)
            add(split, "the true moments", context["truth"])
    notes = [
        f"Common and rare are {metrics.HEADLINE} on the thirds of the queries whose positions are most and least "
        "common in training, and balanced weighs each query by its rarity. The last two columns say how far positions "
        "overlap those of training, and how many moments hit the best fixed window. Where either exceeds that of the "
        "true moments, a method leans on the training prior."
    ]
    header = ["split", "method", metrics.HEADLINE, *_AUDITED.values()]
    return Table(f"{benchmark}_audit", f"Bias audit on {benchmark}", header, rows, notes + _notes(groups))


def by_lambda(group: Group, split: str) -> dict[float, Estimate]:
    curves = [run.metrics["by_lambda"][split] for run in group.runs]
    return {
        float(weight): Estimate.over_seeds([curve[weight][metrics.HEADLINE] for curve in curves])
        for weight in curves[0]
    }


def lambda_table(benchmark: str, group: Group) -> Table:
    curves = {split: by_lambda(group, split) for split in group.lambda_splits}
    rows: list[list[Cell]] = [
        [f"{weight:g}", *(curve[weight] for curve in curves.values())] for weight in next(iter(curves.values()))
    ]
    notes = [f"{len(group.runs)} seed(s), with no retraining. Choose λ on val only.", *_notes([group])]
    return Table(f"{benchmark}_lambda", f"{metrics.HEADLINE} by λ for {group.label}", ["λ", *curves], rows, notes)


# The figures that the paper and its supplement print (Jiang et al., ACM MM 2024). None is ours.
FEATURES = "the paper's"
_DR = [(split, f"dR@1,IoU={iou}") for iou in (0.3, 0.5, 0.7) for split in ("test_iid", "test_ood")]
_R = [(split, f"R@1,IoU={iou}") for iou in (0.5, 0.7) for split in ("test_iid", "test_ood")]
_R_CG = [(split, f"R@1,IoU={iou}") for iou in (0.5, 0.7) for split in ("test_trivial", "novel_word")]

# Each row is (method, columns, values).
_ROWS: dict[str, list[tuple[str, list[tuple[str, str]], tuple[float, ...]]]] = {
    "charades_cd": [
        ("CAEM", _DR + _R, (70.22, 60.57, 63.38, 48.72, 43.76, 26.36, 68.53, 54.42, 46.17, 28.29)),
        ("CAEM, no TCA / CAF", _DR, (67.60, 56.20, 58.95, 44.37, 41.85, 23.99)),
        ("CAEM, no CAF / L_cl / L_mlm", _DR, (67.04, 59.32, 58.86, 48.00, 41.55, 27.47)),
        ("CAEM, no CAF", _DR, (68.56, 58.69, 61.34, 46.34, 42.18, 26.12)),
        ("CAEM, no L_cl / L_mlm", _DR, (69.56, 59.80, 62.28, 48.01, 41.81, 26.04)),
        ("CAEM, no L_cl / L_mlm / L_rlm", _DR, (67.27, 57.78, 57.64, 45.37, 39.18, 25.69)),
        ("CAEM, no L_cl", _DR, (70.12, 59.16, 62.91, 46.41, 41.49, 26.25)),
        ("CAEM, no L_mlm", _DR, (68.19, 60.24, 59.94, 48.22, 42.32, 26.22)),
        ("2D-TAN, no TCA / CAF", _DR[2:], (46.48, 30.77, 28.76, 13.73)),
        ("VSLNet, no TCA / CAF", _DR[2:] + _R[1::2], (47.60, 32.72, 29.88, 19.61, 43.08, 22.52)),
        ("VSLNet", _R[1::2], (49.21, 29.10)),
    ],
    "anet_cd": [
        ("CAEM", _DR + _R, (54.16, 38.35, 46.07, 26.42, 33.92, 14.80, 51.55, 28.98, 36.36, 15.54)),
        ("CAEM, no TCA / CAF", _DR, (53.36, 37.20, 44.97, 25.16, 33.08, 14.24)),
        ("CAEM, no CAF / L_cl / L_mlm", _DR, (52.73, 36.00, 44.46, 24.37, 32.09, 13.92)),
        ("CAEM, no CAF", _DR, (52.60, 36.75, 43.83, 25.23, 32.30, 14.26)),
        ("CAEM, no L_cl / L_mlm", _DR, (53.02, 36.87, 44.88, 25.27, 32.75, 14.34)),
        ("CAEM, no L_cl / L_mlm / L_rlm", _DR, (45.37, 29.92, 36.43, 18.06, 24.17, 9.17)),
        ("CAEM, no L_cl", _DR, (54.09, 37.28, 45.48, 25.91, 33.19, 14.68)),
        ("CAEM, no L_mlm", _DR, (53.32, 38.09, 45.46, 25.86, 33.25, 14.60)),
        ("2D-TAN, no TCA / CAF", _DR[2:], (40.87, 18.86, 27.36, 9.77)),
        ("VSLNet, no TCA / CAF", _DR[2:] + _R[1::2], (39.86, 19.57, 26.45, 11.14, 25.40, 13.51)),
        ("VSLNet", _R[1::2], (27.41, 15.04)),
    ],
    "charades_cg": [
        ("CAEM", _R_CG, (62.27, 54.10, 39.44, 35.97)),
        ("2D-TAN, no TCA / CAF", _R_CG, (48.58, 29.36, 26.49, 13.21)),
        ("VSLNet, no TCA / CAF", _R_CG, (45.91, 25.60, 19.80, 10.07)),
    ],
    "anet_cg": [
        ("CAEM", _R_CG, (51.99, 32.52, 34.36, 16.45)),
        ("2D-TAN, no TCA / CAF", _R_CG, (44.50, 23.86, 26.03, 10.37)),
        ("VSLNet, no TCA / CAF", _R_CG, (39.27, 21.68, 23.12, 9.94)),
    ],
}
_NETWORKS = {"matcher": "CAEM", "release": "CAEM", "tan2d": "2D-TAN", "vslnet": "VSLNet"}


def paper_rows(methods: list[Settings]) -> dict[str, dict[tuple[str, str], float]]:
    """For methods on one benchmark: CAEM's row and those of the same methods, by (split, metric)."""
    wanted = {"CAEM"}
    for settings in methods:
        network = _NETWORKS.get(settings.model.backbone.name, "?")
        off = " / ".join(parts_off(settings))
        wanted.add(f"{network}, no {off}" if off else network)
    rows = _ROWS.get(methods[0].data.benchmark_part.name, []) if methods else []
    return {name: dict(zip(columns, values, strict=True)) for name, columns, values in rows if name in wanted}
