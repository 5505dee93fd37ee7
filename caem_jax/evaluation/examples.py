"""The examples that a run stores for its report, which show TCA's two edits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from caem_jax.data import positions
from caem_jax.data.augmentations import Augmentation, Draws, counterfactuals
from caem_jax.data.batches import TrainBatches
from caem_jax.data.excerpts import Excerpts
from caem_jax.paper import tca
from caem_jax.readers.annotations import Query
from caem_jax.readers.features import unit_rows

TYPICAL_EVENTS = {"short": (0.05, 0.3), "long": (0.2, 0.8)}  # The nearest training events are shown.


def tca_edits(
    rule: Augmentation, queries: Sequence[Query], rows: Sequence[int], moments: tca.Moments, draws: Draws
) -> tuple[tca.Edits, Bool[np.ndarray, " rows"], list[tuple[str, str]]]:
    """For these rows of `queries`: their edits, which of them the rule edits, and each one's own and borrowed video."""
    videos, first, own = np.unique([query.video for query in queries], return_index=True, return_inverse=True)
    further = np.random.default_rng(0).integers(1, max(len(videos), 2), len(rows))
    lenders = [queries[row] for row in first[(own[rows] + further) % len(videos)]]
    events = np.where(len(videos) > 1, positions.fractions(lenders), np.nan)
    edits, applies = counterfactuals(rule, moments, draws, events)
    pairs = [(queries[row].video, lender.video) for row, lender in zip(rows, lenders, strict=True)]
    return tca.where(applies, edits, tca.unedited(moments)), applies, pairs


def tca_examples(batches: TrainBatches) -> list[dict[str, Any]]:
    """One short and one long training event, before and after TCA, as far as the rule edits them."""
    examples = (_tca_example(batches, kind) for kind in TYPICAL_EVENTS)
    return [example for example in examples if example]


def _tca_example(batches: TrainBatches, kind: str) -> dict[str, Any] | None:
    moments = positions.fractions(batches.queries)
    lengths = moments[:, 1] - moments[:, 0]
    is_other_kind = (lengths >= tca.LONG_EVENT) != (kind == "long")
    has_several = [len(query.windows) > 1 for query in batches.queries]  # The picture boxes one label.
    row = int(np.lexsort((np.abs(moments - TYPICAL_EVENTS[kind]).sum(axis=1), has_several, is_other_kind))[0])
    if is_other_kind[row] and kind == "short":
        return None
    # Where no event is long, one becomes so in an excerpt of its video.
    share = lengths[row] / np.ptp(TYPICAL_EVENTS[kind]) if is_other_kind[row] else 1.0
    shown = Excerpts.around(moments[[row]], np.ones(1), np.array([share]), np.array([0.5]))
    rule = batches.settings.tca_rule.make()
    edit, applies, pairs = tca_edits(rule, batches.queries, [row], shown.label, np.full((1, rule.draw_count), 0.7))
    if not applies[0]:
        return None
    views = []
    for view in (tca.unedited(shown.label), edit):
        tokens = np.empty((batches.store.sampling.tokens, batches.store.width), np.float32)
        (count,) = batches.store.pool_edits(shown.of_video(view), pairs, [tokens])
        views.append(tokens[:count])
    return {
        "kind": kind,
        "is_excerpt": bool(is_other_kind[row]),
        "video": batches.queries[row].video,
        "query": batches.queries[row].sentence,
        "moments": [shown.label[0].tolist(), edit.moment[0].tolist()],
        "tokens": _main_components(*views),
    }


def _main_components(*views: Float[np.ndarray, "tokens width"]) -> list[Any]:
    """Each view's tokens on the same few directions, which is enough to see footage move."""
    joined = np.concatenate(views)
    directions = np.linalg.svd(joined - joined.mean(axis=0), full_matrices=False)[2][:8]
    projected = (unit_rows(view - joined.mean(axis=0)) @ directions.T for view in views)
    return [np.round(np.nan_to_num(view.astype(np.float64)), 4).tolist() for view in projected]
