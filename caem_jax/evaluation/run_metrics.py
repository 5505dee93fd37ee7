"""The result of a run or an evaluation: the one type that is built, stored as metrics.json, read and shown."""

from collections.abc import Mapping
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin

from caem_jax.metrics import Scores


class Baseline(NamedTuple):
    window: tuple[float, float]  # as shares of the video
    splits: dict[str, Scores]


class ChosenCheckpoint(NamedTuple):
    metric: str
    split: str
    val_carved_from_train: bool
    step: int
    epoch: float
    score: float
    epochs_trained: float | None = None


class FeatureSet(NamedTuple):
    name: str
    width: int
    fingerprint: str
    extractor: dict | None
    longest_video: float | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.width} wide, {self.fingerprint[:6]})"


class Precision(NamedTuple):
    dtype: str
    setting: str
    products: str


class RunMetrics(NamedTuple):
    """Its fields are the keys of metrics.json."""

    format_version: int
    name: str
    benchmark: str
    seed: int
    splits: dict[str, Scores]
    intervals: dict[str, dict[str, list[float]]]
    discount_ratio: dict[str, dict[str, float | None]]  # by shifted split
    made_up: bool
    baselines: dict[str, Baseline]
    features: FeatureSet
    conventions: dict[str, str]
    rules: dict  # its changes to `metrics.USUAL`
    notes: list[str]
    lambda_: float | None
    has_presence: bool  # whether it is known to tell if a query is in a video
    unscored: list[str] | None = None  # the splits that have predictions and no labels
    precision: Precision | None = None
    zero_shot: Mapping[str, Scores] = {}
    by_lambda: Mapping[str, dict[float, Scores]] = {}
    # Only `evaluate` gives the next five, and only training the last two.
    seen_in_training: dict[str, int | None] | None = None
    unseen: dict[str, Scores] | None = None
    shift: float | None = None
    among: int | None = None
    corpus: bool | None = None
    selection: ChosenCheckpoint | None = None
    devices: str = ""
    placement: str = ""

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "RunMetrics":
        """From the JSON of any release. A damaged one raises a built-in error here, and nowhere later."""
        if not all("n" in scores for scores in stored["splits"].values()):
            raise KeyError("n")
        return from_json(cls, _lacking_in_earlier_releases(stored) | dict(stored))

    @property
    def shown_splits(self) -> list[str]:
        """The test splits, or val where there are none."""
        return [split for split in self.splits if split != "val"] or list(self.splits)


def _lacking_in_earlier_releases(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The migration. Format 1 tells of made-up data only in a note, whose words can no longer change."""
    return {
        "benchmark": stored["name"].partition(":")[0],
        "intervals": {},
        "made_up": any("data is made up" in note for note in stored["notes"]),
        "rules": {},
        "has_presence": False,
    }


def as_json(value: Any) -> Any:
    """A named tuple becomes an object, without the fields that have their defaults."""
    if hasattr(value, "_fields"):
        defaults = value._field_defaults.items()
        value = {name.rstrip("_"): own for name, own in value._asdict().items() if (name, own) not in defaults}
    if isinstance(value, dict):
        return {str(key): as_json(own) for key, own in value.items()}
    return list(map(as_json, value)) if isinstance(value, list | tuple) else value


def from_json(kind: Any, value: Any) -> Any:
    """Undoes `as_json`, and converts every value to its annotated type."""
    origin = get_origin(kind)
    parts = get_args(kind)
    if hasattr(kind, "_fields"):
        given = {name: value[name.rstrip("_")] for name in kind._fields if name.rstrip("_") in value}
        return kind(**{name: from_json(kind.__annotations__[name], own) for name, own in given.items()})
    if origin is UnionType:
        return None if value is None else from_json(parts[0], value)
    if origin in (dict, Mapping):
        return {parts[0](key): from_json(parts[1], own) for key, own in value.items()}
    if origin in (list, tuple):
        kinds = parts * len(value) if origin is list else parts
        return origin(from_json(*pair) for pair in zip(kinds, value, strict=True))
    return value if kind is float and isinstance(value, int) else kind(value)  # Counts stay whole.
