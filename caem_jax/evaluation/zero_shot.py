"""Zero-shot on whole splits: as an evaluation of its own, and as a baseline beside a trained model."""

import collections
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from caem_jax import metrics
from caem_jax.backbones import evidence
from caem_jax.config.settings import Settings
from caem_jax.data.corpus import Corpus
from caem_jax.data.text import load_sentences
from caem_jax.data.vocabulary import QueryVectors, WholeSentences
from caem_jax.encoders.loading import text_tower
from caem_jax.encoders.pretrained import Pretrained
from caem_jax.encoders.protocols import SentenceEncoder
from caem_jax.encoders.queries import Directions, EncodedQuery, QueryReader
from caem_jax.errors import CaemError
from caem_jax.evaluation.answers import Answers, score_answers
from caem_jax.inference.moments import LengthHint, MatchScale
from caem_jax.inference.zero_shot import Similarity
from caem_jax.readers.annotations import Query
from caem_jax.readers.features import unit_rows

logger = logging.getLogger(__name__)

CHECKED_QUERIES = 500


def directions_of(settings: Settings, corpus: Corpus) -> WholeSentences:
    """The corpus's sentences in the space of its features."""
    text = dataclasses.replace(settings.text, unit="direction")
    return load_sentences(text, corpus.usable_queries(), (corpus.features, corpus.scan.width))[0]


def answer_zero_shot(
    settings: Settings,
    corpus: Corpus,
    directions: WholeSentences,
    queries: Sequence[Query],
    with_saliency: bool = False,
) -> Answers:
    hint = LengthHint(settings.length_prior.moment_seconds or None, settings.length_prior.moment_spread or None)
    encoded = _encoded(settings, directions, [query.sentence for query in queries])
    depth = settings.scoring.rules.depth
    ranked = np.full((len(queries), depth, 3), np.nan)
    saliency: list[list[float]] = [[] for _ in queries]
    by_video = collections.defaultdict(list)
    for number, query in enumerate(queries):
        by_video[query.video, query.duration].append(number)
    for (video, duration), numbers in by_video.items():
        rows = corpus.features.read(video)
        for number in numbers:
            scale = MatchScale.of(encoded[number], duration)
            similarity = Similarity(rows, duration, encoded[number], hint, scale)
            moments = similarity.moments(depth, settings.ranking.nms)
            ranked[number, : len(moments)] = moments
            if with_saliency:
                saliency[number] = similarity.saliency(queries[number].clips).tolist()
    return Answers(ranked, presence=ranked[:, 0, 2], saliency=saliency if with_saliency else None)


def has_level(settings: Settings, directions: WholeSentences) -> bool:
    encoder = _encoder(settings, directions)
    return encoder is not None and encoder.match_level is not None


def _encoder(settings: Settings, directions: WholeSentences) -> SentenceEncoder | None:
    return None if settings.text.features else cast(Directions, directions.make_encoder()).encoder


def _encoded(settings: Settings, directions: WholeSentences, sentences: Sequence[str]) -> list[EncodedQuery]:
    """The kept directions serve, unless the encoder reads a query in a wording of its own."""
    vectors = directions.sentence_vectors(sentences)
    encoder = _encoder(settings, directions)
    if encoder is None:
        return [EncodedQuery(vector) for vector in vectors]
    reader = QueryReader(encoder)
    return reader.read(sentences) if encoder.wording else list(map(reader.with_direction, sentences, vectors))


def zero_shot_baseline(settings: Settings, corpus: Corpus, text: QueryVectors, splits: Sequence[str]) -> dict[str, Any]:
    """Its scores by split, or nothing where the model's text encoder does not share the features' space."""
    if settings.model.is_aligned and isinstance(text, WholeSentences):
        directions = text
    elif _shares_a_space(settings, corpus):
        directions = directions_of(settings, corpus)
    else:
        return {}
    scores = {}
    for split in splits:
        queries = corpus.splits[split]
        answers = answer_zero_shot(settings, corpus, directions, queries, with_saliency=corpus.has_highlights)
        scores[split] = metrics.summarise(score_answers(answers, queries, settings.scoring.rules))
    return scores


def _shares_a_space(settings: Settings, corpus: Corpus) -> bool:
    name = settings.text.encoder.name
    if not name or settings.text.encoder.is_own:
        return False
    try:
        pretrained = Pretrained(name)
    except CaemError:  # A model that knows all the words needs no encoder to be scored.
        return False
    if made_by := corpus.features.extractor:
        return made_by["revision"] == pretrained.description["revision"]
    return pretrained.family != "bert" and text_tower(pretrained).width == corpus.scan.width


def warn_of_different_spaces(settings: Settings, corpus: Corpus, directions: WholeSentences) -> None:
    """Where the spaces are the same, a sentence is closer to the rows of its moment than to its video's others."""
    train = [query for query in corpus.splits.get("train", ()) if query.windows]
    if len(train) < 2:
        return
    queries = train[:: -(-len(train) // CHECKED_QUERIES)]
    leads = []
    for query, vector in zip(queries, directions.sentence_vectors([q.sentence for q in queries]), strict=True):
        similarity = evidence.standardised(unit_rows(corpus.features.read(query.video)) @ vector)
        inside = np.diff(np.linspace(0, query.duration, len(similarity) + 1).clip(*query.windows[0]))
        leads.append(similarity @ inside / max(inside.sum(), 1e-9))
    if np.mean(leads) <= 2 * np.std(leads, ddof=1) / len(leads) ** 0.5:
        logger.warning(
            "On %d training labels, the similarity of %s and %s finds moments no better than chance. Unless those are "
            "too few to tell, their spaces differ. Give the text encoder of the model that made the features.",
            len(leads),
            settings.text.features or settings.text.encoder.name,
            corpus.features.name,
        )
