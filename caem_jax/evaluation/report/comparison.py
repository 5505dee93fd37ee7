"""The methods on one benchmark, side by side: their columns, their paired differences, and what is said of them."""

import dataclasses
import functools
import re
from collections.abc import Sequence

from caem_jax import metrics
from caem_jax.data.benchmarks import BENCHMARKS
from caem_jax.errors import CaemError, argument
from caem_jax.evaluation.report.methods import Method, SplitResult, contents, have_positions
from caem_jax.evaluation.tables import BestEstimate, Cell, Estimate, Table, as_printed

_OF_ABSENT = re.compile(rf"{metrics.PRESENCE}|.*rejection")
_MARKS = {0.01: "‡", 0.05: "†"}
_MARKS_MEAN = "† and ‡ mark a difference from {} at p < 0.05 and p < 0.01, by a paired bootstrap."
_WHOLE = 0.95  # of a published split's queries, since some are unusable and copies differ


def splits_of(methods: Sequence[Method], only: Sequence[str] = ()) -> list[str]:
    found = list(dict.fromkeys(split for method in methods for split in method.splits))
    return [split for split in only if split in found] if only else found


def metric_names(methods: Sequence[Method]) -> list[str]:
    found = (name for method in methods for result in method.splits.values() for name in result.scores[0])
    return [name for name in dict.fromkeys(found) if name != "n"]


def chosen_columns(asked: Sequence[str], methods: Sequence[Method]) -> list[str]:
    """Each is a metric's name, or its short form, such as R1@0.5 for R@1,IoU=0.5."""
    known = metric_names(methods)
    names: list[str] = []
    for name in asked:
        if names and f"{names[-1]},{name.strip()}" in known:  # as "highlight mAP,good", once parted at commas
            name = f"{names.pop()},{name.strip()}"
        names.append(re.sub(r"^(d?R)@?(\d+)@", r"\1@\2,IoU=", name.strip()))
    if unknown := [name for name in names if name not in known]:
        raise CaemError(
            f"No row has the metric {unknown[0]!r}. Choose {argument('columns')} among {'; '.join(known)}. "
            f"{argument('ious')} and {argument('ranks')} add others."
        )
    return names


def _paired(ours: SplitResult, theirs: SplitResult) -> metrics.Outcomes:
    is_same = contents(ours.absent) == contents(theirs.absent)
    queries = [*theirs.queries, *theirs.absent] if is_same else theirs.queries
    first, second = (
        [
            {name: own[: len(queries)] for name, own in seed.scores.items() if is_same or not _OF_ABSENT.match(name)}
            for seed in result.seeds
        ]
        for result in (ours, theirs)
    )
    return metrics.bootstrap(first, [query.video for query in queries], second)


@dataclasses.dataclass
class Comparison:
    methods: list[Method]
    reference: Method
    splits: list[str]

    @property
    def benchmark(self) -> str:
        return self.reference.benchmark

    @property
    def is_made_up(self) -> bool:
        return any(method.is_made_up for method in self.methods)

    @property
    def trained(self) -> list[Method]:
        """The methods that are runs, with the reference first."""
        return [method for method in sorted(self.methods, key=lambda own: own is not self.reference) if method.runs]

    @property
    def reference_name(self) -> str:
        """For a caption, where a label made of keys or of a file's name would not do."""
        return self.reference.label if self.reference.is_named else "the reference"

    def results(self, split: str) -> list[tuple[Method, SplitResult]]:
        return [(method, method.splits[split]) for method in self.methods if split in method.splits]

    def counts(self, split: str) -> list[int]:
        return list(dict.fromkeys(int(result.scores[0]["n"]) for _, result in self.results(split)))

    @functools.cached_property
    def differences(self) -> dict[tuple[str, Method], metrics.Outcomes | None]:
        """Each row less the reference, by split, or None for a row with other queries."""
        found = {}
        for split in self.splits:
            theirs = self.reference.splits.get(split)
            for method, ours in self.results(split):
                if theirs and theirs.queries and method is not self.reference:
                    is_paired = contents(ours.queries) == contents(theirs.queries)
                    found[split, method] = _paired(ours, theirs) if is_paired else None
        return found

    def marked_mean(self, method: Method, split: str, metric: str) -> Cell:
        mean = method.mean(split, metric)
        outcomes = self.differences.get((split, method))
        mark = next(
            (mark for level, mark in _MARKS.items() if outcomes and outcomes.p_values.get(metric, 1) < level), ""
        )
        return mean._replace(mark=mark) if mean else ""

    def placed(self, split: str) -> list[tuple[Method, SplitResult]]:
        """The `results` whose moments are known as shares of their videos."""
        return [(method, result) for method, result in self.results(split) if have_positions(result.queries)]

    @functools.cached_property
    def notes(self) -> list[str]:
        """For the author, and true of every table."""
        inclusive = self.reference.rules.inclusive
        tie = "hit" if inclusive else "miss"
        notes = [
            f"For R@k, an IoU equal to the threshold is a {tie}. {argument('inclusive', not inclusive)} changes that."
        ]
        if names := dict.fromkeys(str(method.runs[0].metrics.features) for method in self.trained):
            notes.append(f"Features: {' and '.join(names)}.")
        if unknown := [method.label for method in self.methods if not method.runs]:
            notes.append(f"The features of {', '.join(unknown)} are not known.")
        for method in self.methods:
            for note in method.notes:
                needs_label = method.runs and not all(note in other.notes for other in self.trained)
                notes.append(f"{method.label}: {note}" if needs_label else note)
        return notes

    def facts(self, has_thresholds: bool = True) -> list[str]:
        """What a paper's reader needs, with no file, key or advice in it."""
        known = BENCHMARKS.get(self.benchmark)
        counts = {split: self.counts(split) for split in self.splits}
        sizes = [
            f"{' or '.join(f'{n:,}' for n in own)} queries in {as_printed(split)}" for split, own in counts.items()
        ]
        is_subset = any(method.runs[0].lacks_features() for method in self.trained) or any(
            min(own) < _WHOLE * known.sizes.get(split, 0) for split, own in counts.items() if known
        )
        facts = {
            f"There are {' and '.join(sizes)}.": True,
            "The answer is sought in all videos of the split.": self.reference.rules.corpus,
            "An IoU equal to the threshold is a hit.": self.reference.rules.inclusive and has_thresholds,
            "The data is made up.": self.is_made_up,
            "Only a subset of the benchmark is used.": is_subset,
        }
        return [fact for fact, holds in facts.items() if holds]

    def table(
        self,
        name: str,
        subject: str,
        header: list[str],
        rows: list[list[Cell]],
        legend: Sequence[str] = (),
        notes: Sequence[str] = (),
        is_main: bool = False,
    ) -> Table:
        """A table whose caption and notes explain as much as its cells show. `legend` goes into both."""
        cells = [cell for row in rows for cell in row if isinstance(cell, Estimate)]
        legend = list(legend)
        if any(cell.deviation is not None for cell in cells):
            seeds = sorted({len(result.scores) for own in self.methods for result in own.splits.values()} - {1})
            legend.append(f"Mean ± standard deviation over {' or '.join(map(str, seeds))} seeds.")
        if any(isinstance(cell, BestEstimate) for cell in cells):
            legend.append("The best is in bold.")
        has_marks = any(cell.mark for cell in cells)
        marks = [_MARKS_MEAN] if has_marks else []
        has_thresholds = any("IoU=" in text for text in (subject, *header))
        known = BENCHMARKS.get(self.benchmark)
        where = f" on {known.title}" if known and known.tests else ""
        caption = [f"{subject}{where}, in percent.", *legend, *(mark.format(self.reference_name) for mark in marks)]
        notes = [*legend, *(mark.format(self.reference.label) for mark in marks), *notes, *self.notes]
        return Table(
            f"{self.benchmark}_{name}",
            subject,
            header,
            rows,
            list(dict.fromkeys(notes)),
            " ".join(caption + self.facts(has_thresholds)),
            self.reference.label if has_marks and not self.reference.is_named else "",
            self.benchmark,
            is_main,
        )
