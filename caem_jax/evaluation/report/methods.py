"""A row of a report: one method on one benchmark, whether it comes from runs or from files of predictions."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from caem_jax import files, metrics
from caem_jax.data.benchmarks import USUAL_SHIFTS
from caem_jax.evaluation.audit import blind_label, score_window
from caem_jax.evaluation.report.runs import FinishedRun
from caem_jax.evaluation.scored_file import ScoredFile
from caem_jax.evaluation.tables import Estimate
from caem_jax.metrics import Scores
from caem_jax.readers.annotations import Annotations, Query


def have_positions(queries: Sequence[Query]) -> bool:
    """Whether their moments can be placed as shares of their videos."""
    return bool(queries) and all(query.windows and query.duration > 0 for query in queries)


def contents(queries: Sequence[Query]) -> list[object]:
    """What two lists of queries must share to be paired, whatever their ids."""
    return [(query.video, query.sentence, query.windows) for query in queries]


class SplitResult(NamedTuple):
    """A method on one split. A run without its true moments has only the scores."""

    scores: list[Scores]  # of each seed
    seeds: Sequence[ScoredFile] = ()
    queries: Sequence[Query] = ()
    absent: Sequence[Query] = ()
    blind: Mapping[str, Scores] = {}  # by label
    zero_shot: Scores | None = None
    discount_ratios: Sequence[Mapping[str, float | None]] = ()  # of each seed, where runs stored them under these rules

    @classmethod
    def of(
        cls,
        truth: Annotations,
        seeds: list[ScoredFile],
        windows: Mapping[str, tuple[float, float]],
        rules: metrics.Rules,
    ) -> "SplitResult":
        """`windows` are those of the blind baselines."""
        blind = {
            blind_label(name, window): metrics.summarise(score_window(window, truth.queries, rules))
            for name, window in windows.items()
            if have_positions(truth.queries)
        }
        return cls([metrics.summarise(seed.scores) for seed in seeds], seeds, truth.queries, truth.absent, blind)

    @property
    def best_spans(self) -> Float[np.ndarray, "seeds queries 2"]:
        """In seconds."""
        return np.array([seed.spans[:, 0, :2] for seed in self.seeds])

    @property
    def per_query(self) -> metrics.PerQuery:
        """Each query's scores, averaged over the seeds."""
        return metrics.over_seeds([seed.scores for seed in self.seeds])


@dataclasses.dataclass(eq=False)
class Method:
    label: str
    benchmark: str
    rules: metrics.Rules
    splits: dict[str, SplitResult]  # the test splits, or val where there are none
    train: list[Query]  # empty where they are not known
    notes: list[str]  # what must be said beside its scores
    is_made_up: bool
    paths: Sequence[files.Path]  # of its runs or its files
    runs: Sequence[FinishedRun] = ()
    is_named: bool = False  # whether the user chose its label
    style: int = 0  # the number of its colour and marker, in every figure

    @property
    def features(self) -> str:
        return self.runs[0].metrics.features.name if self.runs else "unknown"

    def holds(self, path: files.Path) -> bool:
        return any(own == path or (self.runs and own.is_relative_to(path)) for own in self.paths)

    def mean(self, split: str, metric: str, digits: int = 1) -> Estimate | None:
        return Estimate.of_metric(self.splits[split].scores if split in self.splits else [], metric, digits)

    def discount(self, split: str, metric: str = metrics.HEADLINE) -> Estimate | None:
        """As its runs stored it, or else from its means, where the split is a usual shift of another."""
        if split in self.splits and (stored := self.splits[split].discount_ratios):
            return Estimate.of_metric(stored, metric, digits=2)
        plain = self.mean(dict(USUAL_SHIFTS).get(split, ""), metric)
        shifted = self.mean(split, metric)
        ratio = metrics.discount_ratio(plain.value, shifted.value) if plain and shifted else None
        return None if ratio is None else Estimate(ratio, digits=2)
