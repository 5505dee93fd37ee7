"""The best scores that a backbone's grid allows: those of an oracle that picks the cell nearest to a true moment."""

import functools
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from caem_jax import metrics
from caem_jax.backbones.build import build_model
from caem_jax.batch import Footage, Sampling, Sizes
from caem_jax.config.settings import Settings
from caem_jax.data import footage
from caem_jax.data.corpus import Corpus
from caem_jax.inference.windows import Windowing
from caem_jax.readers.annotations import Query
from caem_jax.spans import span_iou

LOW = 90  # A ceiling of the headline below this gets a note.


def _spans(cells: Int[np.ndarray, "cells 2"], sampling: Sampling, rows: int) -> Float[np.ndarray, "spans 2"]:
    """As fractions of a window of so many rows. A cell joins two instants, or else spans whole clips."""
    edges = cells if sampling.kind in ("instants", "release") else cells + np.array([0, 1])
    steps = min(rows, edges.max()) if sampling.kind == "padded" else edges.max()
    return edges[edges[:, 1] <= steps] / steps


def add_ceilings(report: dict[str, Any], settings: Settings, corpus: Corpus) -> None:
    """Gives each labelled split of `check`'s report its "ceiling", over the windows in which the model would answer."""
    train = corpus.splits.get("train")
    if not train or not train[0].windows:
        return
    backbone = build_model(settings.model, Sizes(corpus.scan.width, 1, 1, footage.moment_lengths(train))).backbone
    cells = backbone.cells
    if cells is None or len(np.unique(cells, axis=0)) <= cells.max() + 1:  # A mere list of slots is no grid.
        return
    sampling = backbone.sampling
    seen = footage.measure(train, corpus.features.read, sampling.tokens) if settings.batches.excerpts else Footage()
    windowing = Windowing(sampling, settings.data.center, seen, corpus.describe_features()["longest_video"])

    @functools.lru_cache(maxsize=1)
    def grid(video: str, duration: float) -> Float[np.ndarray, "spans 2"]:
        # Only cuts depend on what the rows hold.
        rows = corpus.features.read(video) if seen.window else np.empty((corpus.scan.rows[video], 0))
        layout = windowing.layout(rows, duration)
        windows = zip(layout.windows, np.diff(layout.rows)[:, 0].tolist(), strict=True)
        return np.concatenate(
            [start + (end - start) * _spans(cells, sampling, count) for (start, end), count in windows]
        )

    def best(query: Query) -> Float[np.ndarray, " 2"]:
        spans = grid(query.video, query.duration)
        return spans[span_iou(spans[:, None], np.array(query.windows)[None]).max(axis=1).argmax()]

    rules = settings.scoring.rules._replace(ranks=(1,))
    ceilings = {}
    for split, queries in corpus.splits.items():
        if queries[0].windows:
            queries = sorted(queries, key=lambda query: query.video)
            oracle = np.array([[best(query)] for query in queries])
            scores = metrics.score_queries(oracle, [q.windows for q in queries], np.full(len(queries), np.nan), rules)
            ceilings[split] = report["splits"][split]["ceiling"] = {n: float(own.mean()) for n, own in scores.items()}
    if (reach := ceilings["train"][metrics.HEADLINE]) < LOW:
        report["notes"].append(
            f"The model's grid can hit only {reach:.0f}% of the training queries at IoU 0.5, since their moments are "
            "short beside its steps. Raise model.clips" + ("." if seen.window else ", or set data.excerpts=true.")
        )
