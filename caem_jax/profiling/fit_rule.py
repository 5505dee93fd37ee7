"""Fits the constants of the zero-shot rule to labelled sets, and says what each term earns.

    python -m caem_jax.profiling.fit_rule --set FEATURES ENCODER ANNOTATIONS... [--set ...]

Give training labels only. A constant moves if a choice made on the other folds of videos gains more than its standard
error on the held-out ones. To use the values that it prints, write them into inference/rule.py.
"""

import argparse
import copy
import dataclasses
import math
import zlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from caem_jax.backbones.evidence import agreement
from caem_jax.data import positions
from caem_jax.encoders.loading import load_text_encoder
from caem_jax.encoders.protocols import SentenceEncoder
from caem_jax.encoders.queries import Directions, QueryReader, require_same_width
from caem_jax.errors import CaemError
from caem_jax.inference.moments import Curve
from caem_jax.inference.rule import RULE, Rule
from caem_jax.profiling import inputs
from caem_jax.readers.annotations import Query
from caem_jax.readers.features import Features
from caem_jax.spans import span_iou

FOLDS = 4
_FEWEST_VIDEOS = 20
_LEAST_GAIN = 0.01
Scores = Float[np.ndarray, " videos"]


class LabelledSet:
    """Queries with their videos' rows. A query counts half as usual, and half by how rare its position is."""

    def __init__(self, rows: dict[str, np.ndarray], encoder: SentenceEncoder, queries: Sequence[Query]) -> None:
        self._rows = rows
        self._queries = list(queries)
        self._encoded = QueryReader(encoder).read([query.sentence for query in queries])
        videos, self._owners = np.unique([query.video for query in queries], return_inverse=True)
        self.folds = np.array([zlib.crc32(video.encode()) % FOLDS for video in videos])
        fractions = positions.fractions(queries)
        rarity = positions.rarity(fractions, positions.position_density(fractions))
        self._weights = 50 / len(queries) + 50 * rarity / rarity.sum()

    @classmethod
    def read(cls, fields: str, features: str, encoder: str, *annotations: str) -> "LabelledSet":
        with Features([features]) as store:
            read = [inputs.queries_on(store.videos, path, fields, store.durations) for path in annotations]
            queries = [query for own in read for query in own if query.windows and query.duration > 0]
            rows = {video: store.read(video) for video in {query.video for query in queries}}
        if len(rows) < _FEWEST_VIDEOS:
            raise CaemError(
                f"Only {len(rows)} videos of {features} have a duration and a labelled moment. "
                f"Cross-validation needs at least {_FEWEST_VIDEOS}."
            )
        text = load_text_encoder(encoder)
        require_same_width(encoder, Directions(text).width, features, rows[queries[0].video].shape[1])
        print(f"{features}: {len(queries):,} queries in {len(rows):,} videos")
        return cls(rows, text, queries)

    def spliced(self) -> "LabelledSet":
        """The same queries, with each video between two others, as in edited footage."""
        names = sorted(self._rows)
        before = dict(zip(names, np.roll(names, 1).tolist(), strict=True))
        after = dict(zip(names, np.roll(names, -1).tolist(), strict=True))
        spliced = copy.copy(self)
        spliced._rows = {n: np.concatenate([self._rows[each] for each in (before[n], n, after[n])]) for n in names}
        spliced._queries = []
        for query in self._queries:
            row_seconds = query.duration / len(self._rows[query.video])
            windows = np.add(query.windows, len(self._rows[before[query.video]]) * row_seconds)
            duration = len(spliced._rows[query.video]) * row_seconds
            spliced._queries.append(query._replace(duration=duration, windows=tuple(map(tuple, windows))))
        return spliced

    def scores(self, rule: Rule) -> Scores:
        """Each video's part of a soft R@1, in percent."""
        ious = []
        for query, encoded in zip(self._queries, self._encoded, strict=True):
            rows = self._rows[query.video]
            row_seconds = query.duration / len(rows)
            best = next(Curve.of(rows, encoded, row_seconds, rule=rule).moments())
            ious.append(span_iou(np.array([best[:2]]) * row_seconds, np.array(query.windows)).max())
        return np.bincount(self._owners, self._weights * agreement(np.array(ious)))


def total(gains: Scores) -> tuple[float, float]:
    """Their sum, and its standard error over the videos."""
    return float(gains.sum()), float(gains.std() * math.sqrt(len(gains)))


def held_out(scores: Float[np.ndarray, "values videos"], folds: np.ndarray) -> Scores:
    """Each video's score under the value that the other folds prefer."""
    chosen = np.array([scores[:, folds != fold].sum(axis=1).argmax() for fold in range(FOLDS)])
    return scores[chosen[folds], np.arange(len(folds))]


def fit(sets: Sequence[LabelledSet], rule: Rule, names: Sequence[str]) -> Rule:
    """One round over the constants of these names. Every set has the same say."""

    def score(rule: Rule) -> Scores:
        return np.concatenate([each.scores(rule) for each in sets]) / len(sets)

    folds = np.concatenate([each.folds for each in sets])
    current = score(rule)
    for field in (field for field in dataclasses.fields(rule) if field.name in names):
        factors = (1, *field.metadata["factors"])
        values = [float(f"{getattr(rule, field.name) * factor:.2g}") for factor in factors]
        rules = [dataclasses.replace(rule, **{field.name: value}) for value in values]  # type: ignore[arg-type]
        scores = np.stack([current, *map(score, rules[1:])])
        gain, error = total(held_out(scores, folds) - current)
        best = int(scores.sum(axis=1).argmax()) if gain > max(error, _LEAST_GAIN) else 0
        rule = rules[best]
        current = scores[best]
        line = f"{field.name}: {values[0]:g}" + (f" becomes {values[best]:g}, for {gain:+.2f}" if best else " stays")
        if 0 in factors and values[best]:
            line += ", and the term earns {:+.2f} ± {:.2f}".format(*total(current - scores[factors.index(0)]))
        print(line, flush=True)
    return rule


def main() -> None:
    fitted = [field.name for field in dataclasses.fields(Rule) if field.metadata]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--set", nargs="+", action="append", required=True, metavar="FEATURES ENCODER ANNOTATIONS")
    parser.add_argument("--only", nargs="+", choices=fitted, default=fitted, metavar="NAME", help=", ".join(fitted))
    parser.add_argument("--fields", default="", help=inputs.FIELDS)
    parser.add_argument("--spliced", action="store_true", help="Put each video between two others.")
    args = parser.parse_args()
    if any(len(given) < 3 for given in args.set):
        parser.error("Each --set needs its features, their text encoder, and one file of annotations or more.")
    sets = [LabelledSet.read(args.fields, *given) for given in args.set]
    if args.spliced:
        sets = [each.spliced() for each in sets]
    print("In points of soft R@1. A move's gain is held out, and a term earns what is lost without it.")
    rule = fit(sets, RULE, args.only)
    for (features, *_), each in zip(args.set, sets, strict=True):
        before, after = (each.scores(constants).sum() for constants in (RULE, rule))
        print(f"{features}: {before:.2f} before, and {after:.2f} after, which is not held out")
    print("To use these values, write them into caem_jax/inference/rule.py.")


if __name__ == "__main__":
    inputs.run(main)
