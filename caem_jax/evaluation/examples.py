"""What a run keeps for its report: score maps of its best and worst queries, and examples of TCA."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from caem_jax.data import positions
from caem_jax.evaluation.evaluator import Evaluator, Ranked, score_ranked
from caem_jax.inputs.pipeline import TrainBatches
from caem_jax.inputs.tca import LONG_EVENT
from caem_jax.models.build import Params
from caem_jax.readers.annotations import Query
from caem_jax.readers.features import unit_rows

OF_EACH_KIND = 2


def extreme_queries(
    evaluator: Evaluator, params: Params, queries: Sequence[Query], ranked: Ranked
) -> list[dict[str, Any]]:
    iou = score_ranked(ranked, queries)["mIoU"]
    order = np.argsort(-iou, kind="stable").tolist()
    kinds = dict.fromkeys(order[-OF_EACH_KIND:], "worst") | dict.fromkeys(order[:OF_EACH_KIND], "best")
    chosen, examples = sorted(kinds, key=lambda row: -iou[row]), {}
    for indices, branches in evaluator.batches(evaluator.propose, params, [queries[row] for row in chosen]):
        for slot, row in enumerate(chosen[index] for index in indices):
            examples[row] = {
                "kind": kinds[row],
                "video": queries[row].video,
                "query": queries[row].sentence,
                "duration": queries[row].duration,
                "truth": queries[row].windows[0],
                "prediction": ranked[row, 0, :2].tolist(),
                "iou": iou[row] / 100,
                "spans": _rounded(branches.spans[:, slot]),
                "scores": _rounded(branches.scores[:, slot]),
            }
    return [examples[row] for row in chosen]


def tca_examples(batches: TrainBatches) -> list[dict[str, Any]]:
    """One short and one long training event, before and after TCA, as far as the rule edits them."""
    moments = positions.fractions(batches.queries)
    lengths, examples = moments[:, 1] - moments[:, 0], []
    early_and_short = (lengths > 0.15) & (lengths < LONG_EVENT) & (moments[:, 0] < 0.12)
    for row in (*np.flatnonzero(early_and_short)[:1], *np.flatnonzero(lengths >= LONG_EVENT)[:1]):
        query, moment = batches.queries[row], tuple(moments[row].tolist())
        if edited := batches.edited(int(row), moment, 0.7, 0.5):
            tokens, count = batches.store.tokens(query.video)
            before, after = _main_components(tokens[:count], edited[0][: edited[1]])
            examples.append(
                {
                    "video": query.video,
                    "query": query.sentence,
                    "moments": [moment, edited[2]],
                    "tokens": [before, after],
                }
            )
    return examples


def _main_components(*views: Float[np.ndarray, "t d"]) -> list[Any]:
    """Each view's tokens on the same few directions, which is enough to see footage move."""
    joined = np.concatenate(views)
    directions = np.linalg.svd(joined - joined.mean(axis=0), full_matrices=False)[2][:8]
    return [_rounded(unit_rows(view - joined.mean(axis=0)) @ directions.T) for view in views]


def _rounded(values: np.ndarray) -> Any:
    return np.round(np.nan_to_num(values.astype(np.float64)), 4).tolist()
