"""A model's inner values on a split: a few examples for the report, and all of them for the analysis export."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
from jaxtyping import Float

from caem_jax import files, metrics
from caem_jax.data import positions
from caem_jax.data.batches import TrainBatches
from caem_jax.evaluation.answers import Answers, Ranked, score_answers
from caem_jax.evaluation.evaluator import Evaluator
from caem_jax.evaluation.reevaluation import Reevaluation
from caem_jax.models.build import Params
from caem_jax.models.counterfactual import analyse_batch
from caem_jax.paper.tca import LONG_EVENT
from caem_jax.readers.annotations import Query
from caem_jax.readers.features import unit_rows
from caem_jax.storage.model_folder import describe

OF_EACH_KIND = 2


def extreme_queries(
    evaluator: Evaluator, params: Params, queries: Sequence[Query], ranked: Ranked
) -> list[dict[str, Any]]:
    iou = score_answers(Answers(ranked), queries)["mIoU"]
    order = np.argsort(-iou, kind="stable").tolist()
    kinds = dict.fromkeys(order[-OF_EACH_KIND:], "worst") | dict.fromkeys(order[:OF_EACH_KIND], "best")
    chosen = sorted(kinds, key=lambda row: -iou[row])
    examples = {}
    for indices, branches in evaluator.proposals(params, [queries[row] for row in chosen]):
        for slot, row in enumerate(chosen[index] for index in indices):
            examples[row] = {
                "kind": kinds[row],
                "video": queries[row].video,
                "query": queries[row].sentence,
                "duration": queries[row].duration,
                "truth": queries[row].windows,
                "prediction": ranked[row, 0, :2].tolist(),
                "iou": iou[row] / 100,
                "spans": _rounded(branches.spans[:, slot]),
                "scores": _rounded(branches.scores[:, slot]),
            }
    return [examples[row] for row in chosen]


def tca_examples(batches: TrainBatches) -> list[dict[str, Any]]:
    """One short and one long training event, before and after TCA, as far as the rule edits them."""
    moments = positions.fractions(batches.queries)
    lengths = moments[:, 1] - moments[:, 0]
    examples = []
    # The picture boxes one label, so queries with several come last.
    order = np.argsort([len(query.windows) > 1 for query in batches.queries], kind="stable")
    early_and_short = (lengths > 0.15) & (lengths < LONG_EVENT) & (moments[:, 0] < 0.12)
    for row in (*order[early_and_short[order]][:1], *order[lengths[order] >= LONG_EVENT][:1]):
        query = batches.queries[row]
        moment = tuple(moments[row].tolist())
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


def _main_components(*views: Float[np.ndarray, "tokens width"]) -> list[Any]:
    """Each view's tokens on the same few directions, which is enough to see footage move."""
    joined = np.concatenate(views)
    directions = np.linalg.svd(joined - joined.mean(axis=0), full_matrices=False)[2][:8]
    return [_rounded(unit_rows(view - joined.mean(axis=0)) @ directions.T) for view in views]


def _rounded(values: np.ndarray) -> Any:
    return np.round(np.nan_to_num(values.astype(np.float64)), 4).tolist()


FORMAT_VERSION = 1


def export_analysis(job: Reevaluation, split: str, path: files.PathLike) -> None:
    queries = job.corpus.splits[split]
    evaluator = job.evaluator
    caf = job.saved.settings.ranking
    ranked = evaluator.answer(job.params, queries, [caf.weight])[0].ranked
    labelled = bool(queries[0].windows)
    analyse = evaluator.compiled(functools.partial(analyse_batch, evaluator.model, caf.weight, caf.offsets))
    with files.atomic_local_file(path) as partial, h5py.File(partial, "w") as file:
        file.attrs.update(format_version=FORMAT_VERSION, split=split, model=json.dumps(describe(job.saved)))
        for name, field in {"qid": "qid", "video": "video", "query": "sentence"}.items():
            file.create_dataset(name, data=[str(getattr(query, field)) for query in queries], dtype=h5py.string_dtype())
        file["duration"] = [query.duration for query in queries]
        file["truth"] = [query.windows[0] if labelled else (np.nan, np.nan) for query in queries]
        truths = np.full((len(queries), max(len(query.windows) for query in queries), 2), np.nan)
        for row, query in zip(truths, queries, strict=True):
            row[: len(query.windows)] = np.reshape(query.windows, (-1, 2))
        file["truths"] = truths
        file["moments"] = ranked[:, : max(metrics.RANKS)]
        file["iou"] = (
            score_answers(Answers(ranked), queries)["mIoU"] / 100 if labelled else np.full(len(queries), np.nan)
        )
        for rows, arrays in evaluator.batches(analyse, job.params, queries):
            order = np.argsort(rows)  # h5py takes rising indices only.
            for name, array in arrays.items():
                file.require_dataset(name, (len(queries), *array.shape[1:]), np.float32)[rows[order]] = array[order]
