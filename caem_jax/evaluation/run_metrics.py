"""What a run's metrics.json holds, and `evaluate` returns, as one checked type for everything that shows it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from caem_jax import metrics

Scores = dict[str, float]  # by metric, and the number of queries as "n"


class Baseline(NamedTuple):
    window: tuple[float, float]  # as shares of the video
    splits: dict[str, Scores]


class ChosenCheckpoint(NamedTuple):
    """The checkpoint that val chose."""

    metric: str
    epoch: float
    score: float


class FeatureSet(NamedTuple):
    name: str
    width: int
    fingerprint: str

    def __str__(self) -> str:
        return f"{self.name} ({self.width} wide, {self.fingerprint[:6]})"


class Precision(NamedTuple):
    dtype: str
    products: str
    setting: str


def _scores(stored: Mapping[str, Any]) -> Scores:
    return {name: float(value) for name, value in stored.items() if value is not None}


def _by_name(stored: Mapping[str, Any]) -> dict[str, Scores]:
    return {name: _scores(scores) for name, scores in stored.items()}


def _record(kind: Any, stored: Mapping[str, Any]) -> Any:
    return kind(*(cast(stored[name]) for name, cast in kind.__annotations__.items()))


@dataclasses.dataclass(frozen=True)
class RunMetrics:
    name: str
    seed: int
    benchmark: str  # empty where the videos were changed, so that no published figure compares
    splits: dict[str, Scores]
    intervals: dict[str, dict[str, list[float]]]
    discount_ratios: dict[str, Scores]  # by shifted split
    baselines: dict[str, Baseline]
    zero_shot: dict[str, Scores]
    by_lambda: dict[str, dict[float, Scores]]
    rules: metrics.Rules
    features: FeatureSet
    selection: ChosenCheckpoint | None
    precision: Precision | None
    computed_on: str  # where the data lay and the devices, or nothing
    has_presence: bool  # whether it is known to tell if a query is in a video
    is_made_up: bool
    notes: list[str]

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "RunMetrics":
        """From the dict of any release. A damaged one raises a built-in error here, and nowhere later."""
        notes = [str(note) for note in stored["notes"]]
        is_shifted = stored.get("shift") or stored.get("among", 1) > 1 or stored.get("corpus")
        return cls(
            name=str(stored["name"]),
            seed=int(stored["seed"]),
            benchmark="" if is_shifted else str(stored.get("benchmark", stored["name"].partition(":")[0])),
            splits={split: {"n": float(own["n"])} | _scores(own) for split, own in stored["splits"].items()},
            intervals=stored.get("intervals", {}),
            discount_ratios=_by_name(stored["discount_ratio"]),
            baselines={
                name: Baseline((float(blind["window"][0]), float(blind["window"][1])), _by_name(blind["splits"]))
                for name, blind in stored["baselines"].items()
            },
            zero_shot=_by_name(stored.get("zero_shot", {})),
            by_lambda={
                split: {float(weight): _scores(scores) for weight, scores in curve.items()}
                for split, curve in stored.get("by_lambda", {}).items()
            },
            rules=metrics.USUAL.changed(**stored.get("rules", {})),
            features=_record(FeatureSet, stored["features"]),
            selection=_record(ChosenCheckpoint, stored["selection"]) if stored.get("selection") else None,
            precision=_record(Precision, stored["precision"]) if "precision" in stored else None,
            computed_on="the {placement}, on {devices}".format(**stored) if "placement" in stored else "",
            has_presence=bool(stored.get("has_presence")),
            is_made_up=bool(stored.get("made_up", any("data is made up" in note for note in notes))),
            notes=notes,
        )

    @property
    def shown_splits(self) -> list[str]:
        """The test splits, or val where there are none."""
        return [split for split in self.splits if split != "val"] or list(self.splits)
