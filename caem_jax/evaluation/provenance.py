"""How the data that a model is scored on relates to the data that it was trained on."""

import dataclasses
from typing import Any

import numpy as np

from caem_jax import metrics
from caem_jax.data.corpus import Corpus, CorpusSettings, load_corpus
from caem_jax.data.scan import scan_features
from caem_jax.data.sources import Sources
from caem_jax.data.splits import in_order
from caem_jax.evaluation.evaluator import score_ranked
from caem_jax.evaluation.results import Results
from caem_jax.readers.annotations import Query
from caem_jax.readers.fields import VideoIds
from caem_jax.storage.model_folder import SavedModel

NEW_VIDEOS = "new"


def corpus_for(saved: SavedModel, trained_on: Sources) -> Corpus:
    """The data that `saved.config` names. The run's own annotations keep its split of videos, even after an edit."""
    corpus, recorded = load_corpus(saved.config, whole_file=True), saved.origin.get("videos", {})
    is_own = (
        Sources.of(saved.config).annotations == trained_on.annotations
        or corpus.fingerprints()["annotations"] == saved.origin.get("fingerprints", {}).get("annotations")
        or {query.video for query in corpus.queries()} == {video for own in recorded.values() for video in own}
    )
    if not is_own or "imported_from" in saved.origin:
        return corpus
    settings, pooled = CorpusSettings.of(saved.config), ["all"] if "all" in corpus.splits else ["train", *corpus.carved]
    if not recorded or settings.folds or settings.train_queries:
        with corpus.features:
            return load_corpus(saved.config)  # Carving follows the videos' ids, so it comes out as it did.
    if pooled == ["train"]:
        return corpus
    split_of = {video: split for split, videos in recorded.items() for video in videos}
    regrouped: dict[str, list[Query]] = {split: own for split, own in corpus.splits.items() if split not in pooled}
    for query in (query for split in pooled for query in corpus.splits[split]):
        regrouped.setdefault(split_of.get(query.video, NEW_VIDEOS), []).append(query)
    carved: list[str] = [s for s in ("test", "val") if s in regrouped and (pooled == ["all"] or s in pooled)]
    return dataclasses.replace(corpus, splits=in_order(regrouped), carved=carved)


def notes_on_data(saved: SavedModel, corpus: Corpus) -> list[str]:
    notes, own = [], {video for videos in saved.origin.get("videos", {}).values() for video in videos}
    same_labels = corpus.fingerprints()["annotations"] == saved.origin.get("fingerprints", {}).get("annotations")
    if own and own == {query.video for query in corpus.queries()} and not same_labels:
        notes.append("The annotations have changed since training.")
    if NEW_VIDEOS in corpus.splits:
        notes.append(f"The split {NEW_VIDEOS} holds the videos that were added to the annotations after training.")
    if (name := saved.features["name"]) != corpus.features.name:
        notes.append(f"The model was trained on other features: {name}.")
    elif same_labels or (own and all(video in corpus.features for video in own)):
        scan = corpus.scan if same_labels else scan_features(corpus.features, own)
        if scan.fingerprint != saved.features.get("fingerprint"):
            notes.append(f"The features in {name} have changed since training.")
    return notes


def seen_in_training(saved: SavedModel, corpus: Corpus, results: Results) -> dict[str, Any]:
    """Counts each split's queries on training videos, and scores the others. It adds a note where there are any."""
    notes, trained = results.metrics["notes"], saved.training_videos()
    if trained is None:
        if corpus.fingerprints()["annotations"] != saved.origin.get("fingerprints", {}).get("annotations"):
            notes.append("This model does not record its training videos, so some of these may be among them.")
            return {"seen_in_training": dict.fromkeys(results.ranked), "unseen": {}}
        trained = {query.video for query in corpus.splits.get("train", ())}
    ids, counts, unseen = VideoIds(trained, "The model's training videos"), {}, {}
    for split, ranked in results.ranked.items():
        queries = corpus.splits[split]
        is_seen = np.array([ids.find(query.video) is not None for query in queries])
        counts[split] = int(is_seen.sum())
        if not is_seen.any() or split == "train":
            continue
        note = f"{counts[split]:,} of the {len(queries):,} queries of {split} are on videos that the model trained on."
        if not is_seen.all() and queries[0].windows:
            others = [query for query, seen in zip(queries, is_seen, strict=True) if not seen]
            scores = unseen[split] = metrics.summarise(score_ranked(ranked[~is_seen], others))
            note += f" On the other {len(others):,}, {metrics.HEADLINE} is {scores[metrics.HEADLINE]:.2f}"
            note += f" and mIoU is {scores['mIoU']:.2f}."
        notes.append(note)
    return {"seen_in_training": counts, "unseen": unseen}
