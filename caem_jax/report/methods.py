"""A row of a report: one method's results on one benchmark, whether from runs or from plain files."""

import abc
from typing import Any

import numpy as np
from jaxtyping import Float

from caem_jax import metrics
from caem_jax.evaluation.significance import over_seeds
from caem_jax.readers.annotations import Query
from caem_jax.report.tables import Estimate


class Method(abc.ABC):
    label: str

    @property
    @abc.abstractmethod
    def benchmark(self) -> str: ...

    @property
    @abc.abstractmethod
    def splits(self) -> list[str]:
        """The splits that it has scores on."""

    @property
    @abc.abstractmethod
    def notes(self) -> list[str]:
        """What must be said beside its scores."""

    @property
    def features(self) -> dict[str, Any]:
        """Empty where they are unknown."""
        return {}

    @property
    def computed_with(self) -> list[str]:
        """The precision, placement and devices of its runs, where they were recorded."""
        return []

    @property
    def is_made_up(self) -> bool:
        return False

    @abc.abstractmethod
    def scores(self, split: str, metric: str) -> list[float]:
        """One for each seed, or none if it lacks the metric."""

    @abc.abstractmethod
    def metric_names(self, split: str) -> list[str]: ...

    @abc.abstractmethod
    def discount(self, split: str) -> Estimate | None: ...

    @abc.abstractmethod
    def baselines(self, split: str) -> dict[str, dict[str, float]]:
        """The scores of answers that need no training, by their labels."""

    @abc.abstractmethod
    def queries(self, split: str) -> list[Query]:
        """The true moments of a split or of "train", or none if they were not kept."""

    @abc.abstractmethod
    def seed_spans(self, split: str) -> Float[np.ndarray, "seeds n 2"]:
        """The best span for each of `queries`, in seconds."""

    @abc.abstractmethod
    def seed_scores(self, split: str) -> list[metrics.PerQuery]: ...

    def per_query(self, split: str) -> metrics.PerQuery:
        """Each query's scores, averaged over the seeds."""
        return over_seeds(self.seed_scores(split))

    def has_positions(self, split: str) -> bool:
        """Whether its moments can be placed as shares of their videos."""
        queries = self.queries(split)
        return bool(queries) and all(query.windows and query.duration > 0 for query in queries)
