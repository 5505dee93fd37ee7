"""The report's tables for one benchmark: scores, their compact form, intervals, paired differences, the audit and λ."""

import re
from collections.abc import Sequence

from caem_jax import metrics
from caem_jax.config.settings import Settings
from caem_jax.data.benchmarks import BENCHMARKS
from caem_jax.errors import CaemError
from caem_jax.evaluation.answers import AFTER_REJECTION
from caem_jax.evaluation.audit import Audit, blind_label
from caem_jax.evaluation.report.runs import Group, Method, feature_name, parts_off
from caem_jax.evaluation.report.tables import Best, Cell, Estimate, Table, as_printed, with_best_marked
from caem_jax.readers.annotations import Query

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
_OF_ABSENT = re.compile(rf"{metrics.PRESENCE}|.*rejection")
_MARKS = {0.01: "‡", 0.05: "†"}
_WHOLE = 0.95  # of a published split's queries, since some are unusable and copies differ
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


def _metric_names(groups: Sequence[Method]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for split in group.splits for name in group.metric_names(split)))


def usual_columns(groups: Sequence[Method], usual: Sequence[str]) -> list[str]:
    known = _metric_names(groups)
    queries = [query for split in groups[0].splits for query in groups[0].queries(split)]
    by_map = "mAP" in known and sum(len(query.windows) > 1 for query in queries) > len(queries) / 10
    if by_map:  # Differences are too wide for all five.
        usual = [name for name in BY_MAP if usual != PAIRED or "mAP@" not in name]
    return groups[0].rules.columns(usual)


def task_columns(groups: Sequence[Method], task: str) -> list[str]:
    """None unless a row was scored on it. Every run has a presence AUROC, which alone is no such score."""
    names = [name for name in _metric_names(groups) if re.match(TASKS[task][1], name)]
    parted = {name.partition(",")[0] for name in names if "," in name}  # Sets of absent queries stand for their sum.
    return [] if names == [metrics.PRESENCE] else [name for name in names if name not in parted]


def chosen_columns(asked: Sequence[str], groups: Sequence[Method]) -> list[str]:
    """Each is a metric's name, or its short form, such as R1@0.5 for R@1,IoU=0.5."""
    known = _metric_names(groups)
    names: list[str] = []
    for name in asked:
        if names and f"{names[-1]},{name.strip()}" in known:  # as "highlight mAP,good", once parted at commas
            name = f"{names.pop()},{name.strip()}"
        names.append(re.sub(r"^(d?R)@?(\d+)@", r"\1@\2,IoU=", name.strip()))
    if unknown := [name for name in names if name not in known]:
        raise CaemError(
            f"No row has the metric {unknown[0]!r}. Choose --columns among {'; '.join(known)}. "
            "--ious and --ranks add others."
        )
    return names


def _notes(groups: Sequence[Method]) -> list[str]:
    tie, flag = ("hit", "--noinclusive") if groups[0].rules.inclusive else ("miss", "--inclusive")
    notes = [f"For R@k, an IoU equal to the threshold is a {tie}. {flag} changes that."]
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


def _moments(queries: Sequence[Query]) -> list[object]:
    """What two lists of queries must share to be paired, whatever their ids."""
    return [(query.video, query.sentence, query.windows) for query in queries]


class Differences:
    """Each row less the reference, by metric, on the splits where both have the same queries."""

    def __init__(self, groups: Sequence[Method], reference: Method, splits: Sequence[str] = ()) -> None:
        self.reference = reference
        self.outcomes: dict[tuple[str, str], dict[str, metrics.Outcome]] = {}  # by split and label
        self.notes = []
        for split in splits_of([reference], splits):
            queries = reference.queries(split)
            for group in (group for group in groups if queries and group is not reference and split in group.splits):
                if _moments(group.queries(split)) == _moments(queries):
                    self.outcomes[split, group.label] = self._compared(group, split)
                else:
                    self.notes.append(f"{group.label} has other queries in {split}, so it is not paired there.")

    def _compared(self, group: Method, split: str) -> dict[str, metrics.Outcome]:
        truth = self.reference.truth(split)
        is_same = _moments(group.truth(split).absent) == _moments(truth.absent)
        queries = truth.asked if is_same else truth.queries
        ours, theirs = (
            [
                {name: own[: len(queries)] for name, own in seed.items() if is_same or not _OF_ABSENT.match(name)}
                for seed in each.seed_scores(split)
            ]
            for each in (group, self.reference)
        )
        return metrics.compare(ours, theirs, [query.video for query in queries])

    def mark(self, group: Method, split: str, metric: str) -> str:
        outcome = self.outcomes.get((split, group.label), {}).get(metric)
        return next((mark for level, mark in _MARKS.items() if outcome and outcome.p_value < level), "")

    @property
    def name(self) -> str:
        """The reference in a caption, where a label made of keys or of a file's name would not do."""
        return self.reference.label if self.reference.is_named else "the reference"


def _mean(group: Method, split: str, metric: str, differences: Differences | None) -> Cell:
    scores = group.scores(split, metric) if split in group.splits else []
    if not scores:
        return ""
    return Estimate.over_seeds(scores)._replace(mark=differences.mark(group, split, metric) if differences else "")


def _counts(groups: Sequence[Method], split: str) -> list[int]:
    return list(dict.fromkeys(int(group.scores(split, "n")[0]) for group in groups if split in group.splits))


def _caption(subject: str, groups: Sequence[Method], splits: Sequence[str], *sentences: str) -> str:
    """What a paper's reader needs, with no file, key or advice in it."""
    known = BENCHMARKS.get(groups[0].benchmark)
    where = f" on {known.title}" if known and (known.tests or known.is_made_up) else ""
    rules = groups[0].rules
    counts = {split: _counts(groups, split) for split in splits_of(groups, splits)}
    sizes = [f"{' or '.join(f'{n:,}' for n in own)} queries in {as_printed(split)}" for split, own in counts.items()]
    is_subset = any("queries have features" in note for note in _notes(groups)) or any(
        min(own) < _WHOLE * known.sizes.get(split, 0) for split, own in counts.items() if known
    )
    facts = {
        f"There are {' and '.join(sizes)}.": bool(sizes),
        "The answer is sought in all videos of the split.": rules.corpus,
        "An IoU equal to the threshold is a hit.": rules.inclusive and not subject.startswith(("Highl", "Retr")),
        "The data is made up.": "made-up" not in where and any(group.is_made_up for group in groups),
        "Only a subset of the benchmark is used.": is_subset,
    }
    return " ".join(
        [f"{subject}{where}, in percent.", *filter(None, sentences), *(fact for fact in facts if facts[fact])]
    )


def _of_means(
    name: str,
    title: str,
    subject: str,
    groups: Sequence[Method],
    splits: Sequence[str],
    header: list[str],
    rows: list[list[Cell]],
    notes: list[str],
    differences: Differences | None,
) -> Table:
    """A table of means, whose caption explains as much as its cells show."""
    cells = [cell for row in rows for cell in row if isinstance(cell, Estimate)]
    legend = []
    if any(cell.deviation is not None for cell in cells):
        counts = sorted({len(group.scores(split, "n")) for group in groups for split in group.splits} - {1})
        legend.append(f"Mean ± standard deviation over {' or '.join(map(str, counts))} seeds.")
    if any(isinstance(cell, Best) for cell in cells):
        legend.append("The best is in bold.")
    reference = ""
    if differences and any(cell.mark for cell in cells):
        marks = "† and ‡ mark a difference from {} at p < 0.05 and p < 0.01, by a paired bootstrap."
        notes = [marks.format(differences.reference.label), *notes]
        reference = "" if differences.reference.is_named else differences.reference.label
        caption = _caption(subject, groups, splits, *legend, marks.format(differences.name))
    else:
        caption = _caption(subject, groups, splits, *legend)
    return Table(
        name, title, header, rows, [" ".join(["Percent.", *legend]), *notes, *_notes(groups)], caption, reference
    )


def _figure(scores: dict[str, float], metric: str) -> Cell:
    return Estimate(scores[metric]) if metric in scores else ""


def _lowest(columns: Sequence[str], first: int) -> list[int]:
    """The places of the metrics of which less is better."""
    return [place for place, name in enumerate(columns, first) if name == "false_rejection"]


def score_table(
    benchmark: str,
    groups: Sequence[Method],
    columns: Sequence[str] = COLUMNS,
    splits: Sequence[str] = (),
    differences: Differences | None = None,
) -> Table:
    rows: list[list[Cell]] = []
    published = paper_rows([group.settings for group in groups if isinstance(group, Group)])
    for split in splits_of(groups, splits):
        measured: list[list[Cell]] = []
        untrained: list[list[Cell]] = []
        for group in (group for group in groups if split in group.splits):
            count = str(group.scores(split, "n")[0])
            seeds = str(len(group.scores(split, "n")))
            start = [split, group.label, group.features.get("name", "unknown"), count, seeds]
            measured.append(
                [*start, *(_mean(group, split, m, differences) for m in columns), group.discount(split) or ""]
            )
            for label, scores in group.baselines(split).items():
                features = "none" if label.startswith("blind") else start[2]
                row: list[Cell] = [split, label, features, count, "", *(_figure(scores, m) for m in columns), ""]
                if list(map(str, row)) not in [list(map(str, other)) for other in untrained]:
                    untrained.append(row)
        rows += with_best_marked(measured + untrained, range(5, 5 + len(columns)), _lowest(columns, 5))
        for name, figures in published.items():
            cells: list[Cell] = [
                Estimate(figures[split, m], digits=2) if (split, m) in figures else "" for m in columns
            ]
            if any(cells):
                rows.append([split, f"the paper's figure: {name}", FEATURES, "", "", *cells, ""])
    has_ratio = any(row[-1] for row in rows)
    notes = [f"The discount ratio is (IID - OOD) / IID of {metrics.HEADLINE}."] * has_ratio
    if published:
        notes.append("The paper's figures are copied from it, and rest on its features and the whole data set.")
    notes += _computation_notes(groups)
    header = ["split", "method", "features", "queries", "seeds", *columns, "discount ratio"]
    table = _of_means(
        f"{benchmark}_scores", f"Scores on {benchmark}", "Results", groups, splits, header, rows, notes, differences
    )
    if has_ratio:
        table = table._replace(
            caption=f"{table.caption} The discount ratio is the share of R1@0.5 that the shift takes."
        )
    if any(row[2] == FEATURES for row in rows):
        table = table._replace(caption=f"{table.caption} The paper's figures are those of Jiang et al. (2024).")
    return table


def compact_table(
    benchmark: str,
    groups: Sequence[Method],
    columns: Sequence[str] = COMPACT,
    splits: Sequence[str] = (),
    differences: Differences | None = None,
    task: str = "",
) -> Table:
    """One row for each method, and the splits side by side, as a paper prints them."""
    splits = splits_of(groups, splits)
    places = [(split, metric) for split in splits for metric in columns]
    rows: list[list[Cell]] = [[group.label, *(_mean(group, *at, differences) for at in places)] for group in groups]
    notes = []
    for split in splits:
        counts = list(map(str, _counts(groups, split)))
        rivals = ", so its rows do not all compare" if len(counts) > 1 else ""
        notes.append(f"{split} has {' or '.join(counts)} queries{rivals}.")
    header = ["method", *(f"{split}\n{metric}" for split, metric in places)]
    rows = with_best_marked(rows, range(1, len(header)), _lowest([metric for _, metric in places], 1))
    subject = TASKS[task][0] if task else "Results"
    title = f"{subject if task else 'Scores'} on {benchmark}, by method"
    return _of_means(
        f"{benchmark}_{task or 'compact'}", title, subject, groups, splits, header, rows, notes, differences
    )


def interval_table(
    benchmark: str, groups: Sequence[Method], columns: Sequence[str], splits: Sequence[str] = (), task: str = ""
) -> Table:
    rows: list[list[Cell]] = []
    for split in splits_of(groups, splits):
        for group in (group for group in groups if split in group.splits and group.queries(split)):
            seeds = [{n: seed[n] for n in (*columns, "mIoU") if n in seed} for seed in group.seed_scores(split)]
            outcomes = metrics.compare(seeds, (), [query.video for query in group.truth(split).asked])
            cells = (Estimate(own.value, interval=own.interval) if own else "" for own in map(outcomes.get, columns))
            rows.append([split, group.label, *cells])
    subject = TASKS[task][0] if task else "Results"
    legend = "Brackets hold 95% intervals, from resampling the videos and any seeds."
    name = "_".join(filter(None, [benchmark, task, "intervals"]))
    title = f"{subject if task else 'Scores'} on {benchmark}, with intervals"
    header = ["split", "method", *columns]
    return Table(name, title, header, rows, [legend, *_notes(groups)], _caption(subject, groups, splits, legend))


def paired_table(benchmark: str, groups: Sequence[Method], differences: Differences, columns: Sequence[str]) -> Table:
    rows: list[list[Cell]] = []
    for (split, label), outcomes in differences.outcomes.items():
        rows.append([split, label])
        for found in map(outcomes.get, columns):
            difference = found and Estimate(found.value, interval=found.interval, is_difference=True)
            rows[-1] += [difference, metrics.p_text(found.p_value)] if found and difference else ["", ""]
    legend = "The 95% intervals and two-sided p-values resample both videos and seeds."
    limits = "A method with one seed shows nothing of how its seeds differ. No p-value is corrected for the other rows."
    header = ["split", "method", *(name for metric in columns for name in (f"{metric}\ndifference", f"{metric}\np"))]
    edge = "† and ‡ follow p, which is a little stricter: an interval may just exclude 0 while p is just above 0.05."
    splits = list(dict.fromkeys(split for split, _ in differences.outcomes))
    notes = [f"{legend} {limits}", edge, *differences.notes, *_notes(groups)]
    caption = _caption(f"Differences from {differences.name}", groups, splits, legend)
    return Table(f"{benchmark}_paired", f"Difference from {differences.reference.label}", header, rows, notes, caption)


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
            audit = Audit(members[0].queries("train"), members[0].queries(split), members[0].rules)
            for group in members:
                scores = group.per_query(split)
                add(split, group.label, metrics.summarise(scores) | audit.of(scores, group.seed_spans(split)))
            context = audit.context()
            for name, blind in context["baselines"].items():
                add(split, blind_label(name, blind["window"]), blind)
            add(split, "the true moments", context["truth"])
    legend = (
        f"Common and rare are {metrics.HEADLINE} on the thirds of the queries whose positions are most and least "
        "common in training, and balanced weighs each query by its rarity. The last two columns say how far positions "
        "overlap those of training, and how many moments hit the best fixed window."
    )
    header = ["split", "method", metrics.HEADLINE, *_AUDITED.values()]
    caption = _caption("Bias audit", groups, splits, legend.replace(metrics.HEADLINE, as_printed(metrics.HEADLINE)))
    notes = [
        legend,
        "Where one of those two exceeds that of the true moments, a method leans on the prior.",
    ]
    return Table(f"{benchmark}_audit", f"Bias audit on {benchmark}", header, rows, notes + _notes(groups), caption)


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
    caption = _caption(f"{as_printed(metrics.HEADLINE)} by the weight λ of the counterfactual branch", [group], ())
    return Table(
        f"{benchmark}_lambda", f"{metrics.HEADLINE} by λ for {group.label}", ["λ", *curves], rows, notes, caption
    )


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
