"""The analysis export: a model's inner values on a split, and on TCA's edits of it."""

import functools
import json
from collections.abc import Sequence

import h5py
import jax
import numpy as np
from jaxtyping import Int

from caem_jax import files, metrics
from caem_jax.backbones.analysis import analyse_batch
from caem_jax.batch import AnyVideo
from caem_jax.data import positions
from caem_jax.data.pooling import VideoStore, running_sums
from caem_jax.errors import CaemError
from caem_jax.evaluation.answers import Answers, score_answers
from caem_jax.evaluation.examples import tca_edits
from caem_jax.evaluation.reevaluation import Reevaluation
from caem_jax.paper import tca
from caem_jax.readers.annotations import Query
from caem_jax.storage.model_folder import describe

FORMAT_VERSION = 1


class EditedSplit:
    """One edit for each query, by the model's rule. The draws are fixed, so all models of that rule meet the same."""

    def __init__(self, job: Reevaluation, queries: Sequence[Query]) -> None:
        settings = job.saved.settings
        rule = settings.batches.tca_rule.make()
        draws = np.random.default_rng(1).random((len(queries), rule.draw_count))
        self.truth = positions.fractions(queries)
        self.edits, self._is_edited, self._videos = tca_edits(rule, queries, range(len(queries)), self.truth, draws)
        self._seconds = self.edits.stretch * [query.duration for query in queries]
        self._store = VideoStore(
            lambda video: running_sums(job.corpus.features.read(video), settings.data.center),
            job.evaluator.model.backbone.sampling,
            job.corpus.scan.width,
            videos=0,
            budget_gb=settings.batches.cache_gb,
        )

    def describe(self, file: h5py.File) -> None:
        file["is_edited"] = self._is_edited
        file["edit_pieces"] = self.edits.pieces
        file["edit_borrowed"] = self.edits.borrowed
        borrows = self.edits.borrowed.any(axis=1)
        lenders = [other if borrows[row] else "" for row, (_, other) in enumerate(self._videos)]
        file.create_dataset("borrowed_video", data=lenders, dtype=h5py.string_dtype())
        file["edited_duration"] = self._seconds
        file["edited_truth"] = self.edits.moment * self._seconds[:, None]

    def videos(self, rows: Int[np.ndarray, " batch"]) -> AnyVideo:
        store = self._store
        tokens = np.empty((len(rows), store.sampling.tokens, store.width), np.float32)
        edits = tca.Edits(*(field[rows] for field in self.edits))
        lengths = store.pool_edits(edits, [self._videos[row] for row in rows], list(tokens))
        return store.sampling.video(tokens, lengths, self._seconds[rows].astype(np.float32))


def export_analysis(job: Reevaluation, split: str, path: files.PathLike, counterfactuals: bool = False) -> None:
    queries = job.corpus.splits[split]
    evaluator = job.evaluator
    caf = job.saved.settings.ranking
    labelled = bool(queries[0].windows)
    if counterfactuals and not labelled:
        raise CaemError(f"The split {split} has no labels, so TCA has no event to move. Choose a split with labels.")
    edited = EditedSplit(job, queries) if counterfactuals else None
    ranked = evaluator.answer(job.params, queries, [caf.weight])[0].ranked
    analyse = evaluator.compiled(functools.partial(analyse_batch, evaluator.model, caf.weight, caf.offsets))
    variables = {"params": job.params}
    # Given a path in place of a stream, h5py can swallow a full disk.
    with files.atomic_local_file(path) as partial, open(partial, "w+b") as stream, h5py.File(stream, "w") as file:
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
        if edited:
            edited.describe(file)
        for rows, (video, text, _) in evaluator.inputs(queries, whole=True):
            padded = np.resize(rows, len(video.tokens))
            arrays = analyse(variables, video, text, edited.truth[padded] if edited else None)
            if edited:
                edited_video = jax.device_put(edited.videos(padded), video.tokens.sharding)
                moved = analyse(variables, edited_video, text, edited.edits.moment[padded])
                arrays |= {f"edited_{name}": array for name, array in moved.items()}
            order = np.argsort(rows)  # h5py takes rising indices only.
            for name, array in jax.device_get(arrays).items():
                file.require_dataset(name, (len(queries), *array.shape[1:]), np.float32)[rows[order]] = array[order]
