"""Runs a saved model on its own data or on other data, and says how that relates to its training data."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from caem_jax import devices, metrics
from caem_jax.data.corpus import Corpus, load_corpus, scan_features
from caem_jax.data.sources import DataSettings
from caem_jax.data.splits import in_order
from caem_jax.data.text import load_text, words_of
from caem_jax.data.vocabulary import QueryVectors
from caem_jax.errors import CaemError, some_of
from caem_jax.evaluation.answers import Answers, score_answers
from caem_jax.evaluation.evaluator import Evaluator
from caem_jax.evaluation.results import Evaluation, evaluate_splits
from caem_jax.evaluation.run_metrics import ChosenCheckpoint, RunMetrics, from_json
from caem_jax.evaluation.shifts import NO_SHIFT, Shift
from caem_jax.inference.windows import Windowing
from caem_jax.readers.annotations import Query
from caem_jax.readers.fields import VideoIds
from caem_jax.storage.model_folder import SavedModel, restore_model

logger = logging.getLogger(__name__)


class Reevaluation:
    """A saved model with the data that it is to be scored on."""

    def __init__(self, saved: SavedModel, overrides: Mapping[str, Any], shift: Shift = NO_SHIFT) -> None:
        trained_on = saved.settings.data
        saved = saved.changed(overrides)
        if saved.settings.data.annotations != trained_on.annotations:
            # The ids of other annotations would find the features of the wrong sentences.
            saved = saved.changed({"data.split_names": "open", "data.text_features": ""} | dict(overrides))
        settings = saved.settings
        corpus = corpus_for(saved, trained_on)
        self._notes = notes_on_data(saved, corpus, trained_on) + saved.notes_on_code()
        corpus = shift.applied(corpus)
        saved.require_width(corpus.scan.width, corpus.features.location)
        text = _query_vectors(saved, corpus, reread="data.word_vectors" in overrides)
        model, params = restore_model(saved)
        windowing = Windowing.of(saved, model.backbone.sampling)
        each_device = math.ceil(settings.batches.batch_size / jax.device_count())
        placement = devices.Placement(each_device * jax.device_count())
        self.saved = saved
        self.corpus = corpus
        self.evaluator = Evaluator(settings, model, windowing, corpus, text, placement)
        self.params = jax.device_put(params, placement.replicated)
        self._shift = shift

    def evaluate(self, splits: list[str]) -> Evaluation:
        results = evaluate_splits(self.evaluator, self.params, splits, shift=self._shift)
        results.metrics.notes.extend(self._notes)
        selection = from_json(ChosenCheckpoint | None, self.saved.origin.get("selection"))
        results.metrics = self._shift.recorded_in(_with_seen_videos(self.saved, results))._replace(selection=selection)
        return results


def _query_vectors(saved: SavedModel, corpus: Corpus, reread: bool) -> QueryVectors:
    queries = corpus.usable_queries()
    text = load_text(saved.settings.text, queries)[0] if reread else saved.text(queries)
    if text.width != saved.sizes.word_width:
        raise CaemError(
            f"{saved.settings.text.word_vectors_path()}: vectors of {text.width} numbers, "
            f"but the model needs {saved.sizes.word_width}. Give those of training."
        )
    if unknown := text.unknown(words_of(queries, text.tokenise)):
        logger.info("%d words have no vector: %s", len(unknown), some_of(unknown))
    return text


NEW_VIDEOS = "new"


def corpus_for(saved: SavedModel, trained_on: DataSettings) -> Corpus:
    """The data that `saved.settings` name. The run's own annotations keep its split of videos, even after an edit."""
    settings = saved.settings.data
    corpus = load_corpus(settings, whole_file=True)
    recorded = saved.origin.get("videos", {})
    is_own = settings.annotations == trained_on.annotations or _has_trained_labels(saved, corpus)
    if not is_own or "imported_from" in saved.origin:
        return corpus
    pooled = ["all"] if "all" in corpus.splits else ["train", *corpus.carved]
    if not recorded or settings.folds or settings.train_queries:
        with corpus.features:
            return load_corpus(settings)  # Carving follows the videos' ids, so it comes out as it did.
    if pooled == ["train"]:
        return corpus
    split_of = {video: split for split, videos in recorded.items() for video in videos}
    regrouped: dict[str, list[Query]] = {split: own for split, own in corpus.splits.items() if split not in pooled}
    for query in (query for split in pooled for query in corpus.splits[split]):
        regrouped.setdefault(split_of.get(query.video, NEW_VIDEOS), []).append(query)
    carved: list[str] = [s for s in ("test", "val") if s in regrouped and (pooled == ["all"] or s in pooled)]
    return dataclasses.replace(corpus, splits=in_order(regrouped), carved=carved)


def _has_trained_labels(saved: SavedModel, corpus: Corpus) -> bool:
    return corpus.fingerprints()["annotations"] == saved.origin.get("fingerprints", {}).get("annotations")


def notes_on_data(saved: SavedModel, corpus: Corpus, trained_on: DataSettings) -> list[str]:
    notes = []
    own = {video for videos in saved.origin.get("videos", {}).values() for video in videos}
    same_labels = _has_trained_labels(saved, corpus)
    same_place = saved.settings.data.annotations == trained_on.annotations
    if same_place and own == {query.video for query in corpus.queries()} and not same_labels:
        notes.append("The annotations have changed since training.")
    if NEW_VIDEOS in corpus.splits:
        notes.append(f"The split {NEW_VIDEOS} holds the videos that were added to the annotations after training.")
    name = saved.features["name"]
    if name != corpus.features.name:
        notes.append(f"The model was trained on other features: {name}.")
    elif same_labels or (own and all(video in corpus.features for video in own)):
        scan = corpus.scan if same_labels else scan_features(corpus.features, own)
        if scan.fingerprint != saved.features.get("fingerprint"):
            notes.append(f"The features in {name} have changed since training.")
    return notes


def _with_seen_videos(saved: SavedModel, results: Evaluation) -> RunMetrics:
    """Counts each split's queries on training videos, and scores the others. It adds a note where there are any."""
    corpus = results.corpus
    notes = results.metrics.notes
    trained = saved.training_videos()
    if trained is None:
        if not _has_trained_labels(saved, corpus):
            notes.append("This model does not record its training videos, so some of these may be among them.")
            return results.metrics._replace(seen_in_training=dict.fromkeys(results.answers), unseen={})
        trained = {query.video for query in corpus.splits.get("train", ())}
    ids = VideoIds(trained, "The model's training videos")
    rules = saved.settings.scoring.rules
    counts: dict[str, int | None] = {}
    unseen = {}
    for split, answers in results.answers.items():
        queries = corpus.splits[split]
        is_seen = np.array([ids.find(query.video) is not None for query in queries])
        counts[split] = int(is_seen.sum())
        if not is_seen.any() or split == "train":
            continue
        note = f"{counts[split]:,} of the {len(queries):,} queries of {split} are on videos that the model trained on."
        if not is_seen.all() and queries[0].windows:
            others = [query for query, seen in zip(queries, is_seen, strict=True) if not seen]
            ranked = answers.in_own_video(queries)[~is_seen]
            scores = unseen[split] = metrics.summarise(score_answers(Answers(ranked), others, rules))
            note += f" On the other {len(others):,}, {metrics.HEADLINE} is {scores[metrics.HEADLINE]:.2f}"
            note += f" and mIoU is {scores['mIoU']:.2f}."
        notes.append(note)
    return results.metrics._replace(seen_in_training=counts, unseen=unseen)
