"""A split's score maps, offsets, embeddings and IoU in one HDF5 file; see docs/exports.md."""

import functools
import json

import h5py
import numpy as np

from caem_jax import files
from caem_jax.evaluation.evaluator import score_ranked
from caem_jax.evaluation.reevaluation import Reevaluation
from caem_jax.inference.ranking import Ranking
from caem_jax.models.analysis import analyse_batch
from caem_jax.storage.model_folder import describe

FORMAT_VERSION = 1


def export_analysis(job: Reevaluation, split: str, path: files.PathLike) -> None:
    queries, evaluator, caf = job.corpus.splits[split], job.evaluator, Ranking.of(job.saved.config)
    ranked, labelled = evaluator.rank(job.params, queries, [caf.weight])[0], bool(queries[0].windows)
    analyse = evaluator.compiled(functools.partial(analyse_batch, evaluator.model, caf.weight, caf.offsets))
    with files.atomic_local_file(path) as partial, h5py.File(partial, "w") as file:
        file.attrs.update(format_version=FORMAT_VERSION, split=split, model=json.dumps(describe(job.saved)))
        for name, field in {"qid": "qid", "video": "video", "query": "sentence"}.items():
            file.create_dataset(name, data=[str(getattr(query, field)) for query in queries], dtype=h5py.string_dtype())
        file["duration"] = [query.duration for query in queries]
        file["truth"] = [query.windows[0] if labelled else (np.nan, np.nan) for query in queries]
        file["moments"] = ranked
        file["iou"] = score_ranked(ranked, queries)["mIoU"] / 100 if labelled else np.full(len(queries), np.nan)
        for rows, arrays in evaluator.batches(analyse, job.params, queries):
            order = np.argsort(rows)  # h5py takes rising indices only.
            for name, array in arrays.items():
                file.require_dataset(name, (len(queries), *array.shape[1:]), np.float32)[rows[order]] = array[order]
