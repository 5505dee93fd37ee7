"""The report's tables for one benchmark: scores, paired differences and λ."""

from caem_jax import metrics
from caem_jax.report.paper import FEATURES, paper_rows
from caem_jax.report.runs import Group, feature_name
from caem_jax.report.tables import Cell, Estimate, Table

COLUMNS = ("R@1,IoU=0.5", "R@1,IoU=0.7", "dR@1,IoU=0.3", "dR@1,IoU=0.5", "dR@1,IoU=0.7", "mIoU")
PAIRED = ("R@1,IoU=0.5", "dR@1,IoU=0.5", "mIoU")


def splits_of(groups: list[Group]) -> list[str]:
    return list(dict.fromkeys(split for group in groups for split in group.splits))


def _notes(groups: list[Group]) -> list[str]:
    names = " and ".join(dict.fromkeys(feature_name(group.features) for group in groups))
    return [f"Features: {names}.", *dict.fromkeys(note for group in groups for note in group.runs[0].metrics["notes"])]


def score_table(benchmark: str, groups: list[Group]) -> Table:
    rows: list[list[Cell]] = []
    published = paper_rows([group.config for group in groups])
    for split in splits_of(groups):
        present, blind = [group for group in groups if split in group.splits], []
        for group in present:
            count = str(group.scores(split, "n")[0])
            scores = (Estimate.over_seeds(group.scores(split, metric)) for metric in COLUMNS)
            rows.append(
                [
                    split,
                    group.label,
                    group.features["name"],
                    count,
                    str(len(group.runs)),
                    *scores,
                    group.discount(split) or "",
                ]
            )
            for name, baseline in group.runs[0].metrics["baselines"].items():
                label = "blind: {} [{:g}, {:g}]".format(name, *baseline["window"])
                row: list[Cell] = [
                    split,
                    label,
                    "none",
                    count,
                    "",
                    *(Estimate(baseline["splits"][split][m]) for m in COLUMNS),
                    "",
                ]
                blind += [row] * (row not in blind)
        rows += blind
        for name, figures in published.items():
            cells = [Estimate(figures[split, m], digits=2) if (split, m) in figures else "" for m in COLUMNS]
            if any(cells):
                rows.append([split, f"the paper's figure: {name}", FEATURES, "", "", *cells, ""])  # type: ignore[list-item]
    notes = [
        f"Percent; mean ± standard deviation over seeds. The discount ratio is (IID - OOD) / IID of {metrics.HEADLINE}."
    ]
    notes += ["The paper's figures are copied from it, and rest on its features and the whole data set."] * bool(
        published
    )
    header = ["split", "method", "features", "queries", "seeds", *COLUMNS, "discount ratio"]
    return Table(f"{benchmark}_scores", f"Scores on {benchmark}", header, rows, notes + _notes(groups))


def paired_table(benchmark: str, groups: list[Group], reference: Group) -> Table:
    rows: list[list[Cell]] = []
    notes = ["Scores are averaged over seeds for each query. The 95% intervals resample videos, not seeds."]
    for split in reference.splits:
        queries, theirs = reference.runs[0].truth(split).queries, reference.per_query(split)
        for group in (group for group in groups if group is not reference and split in group.splits):
            if group.runs[0].truth(split).queries != queries:
                notes.append(f"{group.label} has other queries in {split}, so it is not paired there.")
                continue
            difference = metrics.paired_difference(group.per_query(split), theirs)
            intervals = metrics.bootstrap(difference, [query.video for query in queries])
            rows.append([split, group.label, *(Estimate(difference[m].mean(), interval=intervals[m]) for m in PAIRED)])
    return Table(
        f"{benchmark}_paired",
        f"Difference from {reference.label}",
        ["split", "method", *PAIRED],
        rows,
        notes + _notes(groups),
    )


def by_lambda(group: Group, split: str) -> dict[float, Estimate]:
    curves = [run.metrics["by_lambda"][split] for run in group.runs]
    return {
        float(weight): Estimate.over_seeds([curve[weight][metrics.HEADLINE] for curve in curves])
        for weight in curves[0]
    }


def lambda_table(benchmark: str, group: Group) -> Table:
    curves = {split: by_lambda(group, split) for split in group.runs[0].metrics["by_lambda"]}
    rows: list[list[Cell]] = [
        [f"{weight:g}", *(curve[weight] for curve in curves.values())] for weight in curves["val"]
    ]
    notes = [f"{len(group.runs)} seed(s), with no retraining. Choose λ on val only.", *_notes([group])]
    return Table(f"{benchmark}_lambda", f"{metrics.HEADLINE} by λ for {group.label}", ["λ", *curves], rows, notes)
