"""Grounder: answers queries about videos from a model folder."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from caem_jax import files
from caem_jax.backbones.analysis import analyse_batch, attention_weights, labelled_attention
from caem_jax.batch import AnyVideo, Text
from caem_jax.data.vocabulary import QueryVectors, Sentences, padded_length
from caem_jax.encoders.queries import require_sentences, warn_of_cut
from caem_jax.errors import CaemError, argument, quoted, some_of
from caem_jax.inference.answering import WindowAnswers, WindowBatch, answer_windows
from caem_jax.inference.ranking import (
    TOP_K,
    best_in_windows,
    merge_windows,
    require_duration,
    require_queries,
    require_seconds,
    window_weights,
)
from caem_jax.inference.windows import EncodedVideo, Windowing, batch_of
from caem_jax.metrics import saliency_from_spans, whole_clips
from caem_jax.readers.stores import as_rows
from caem_jax.storage.model_folder import SavedModel, read_saved_model, restore_model

BATCH = 16


class Moment(NamedTuple):
    """A span of a video.

    Attributes:
        start: Seconds from the video's beginning.
        end: Seconds from the video's beginning.
        score: From 0 to 1. The score only ranks moments; it is not a probability.
    """

    start: float
    end: float
    score: float


class Grounder:
    """Answers queries about videos with a trained model. Make one with `Grounder.load(folder)`.

    Args:
        saved: A model that is already loaded.

    Example:
        grounder = caem_jax.Grounder.load("runs/demo")
        best = grounder.ground(features, "a person opens the door", duration=31.2)[0]
    """

    def __init__(self, saved: SavedModel) -> None:
        self.saved = saved
        self._ranking = saved.settings.ranking
        self._model, params = restore_model(saved)
        self._variables = {"params": jax.device_put(params)}
        self._text = saved.text()
        self._windowing = Windowing.of(saved, self._model.backbone.sampling)
        self._run = jax.jit(functools.partial(self._model.apply, method="answer"))
        caf = self._ranking
        self._analyse = jax.jit(functools.partial(analyse_batch, self._model, caf.weight, caf.offsets))
        self._attend = jax.jit(functools.partial(attention_weights, self._model))

    @classmethod
    def load(
        cls, folder: files.PathLike, *, caf_weight: float | None = None, overrides: Mapping[str, Any] | None = None
    ) -> "Grounder":
        """Opens a model. It never imports code.

        Args:
            folder: A run folder or a model folder.
            caf_weight: A λ in place of the trained one.
            overrides: Config keys that need no retraining. A model with a class of your own needs it here, as in
                {"model.backbone": MyBackbone}.
        """
        changes = dict(overrides or {}) | ({} if caf_weight is None else {"caf.weight": caf_weight})
        return cls(read_saved_model(folder).changed(changes))

    def encode(
        self,
        features: Float[np.ndarray, "rows width"],
        duration: float,
        *,
        window: float | None = None,
        source: str = "The features",
    ) -> EncodedVideo:
        """Pools a video of any length once, for any number of queries.

        Args:
            features: [rows, width], of the kind that the model was trained on. The rows span the video evenly.
            duration: The video's length in seconds.
            window: Searches in parts of this many seconds, which overlap by half. By default the model chooses them.
            source: What to call the features in a message.
        """
        rows = as_rows(features, source)
        self.saved.require_width(rows.shape[1], source)
        duration = require_seconds(duration, "duration")
        window = None if window is None else require_seconds(window, "window")
        return self._windowing.encode(rows, duration, self._windowing.layout(rows, duration, window))

    def encode_file(self, video: files.PathLike, *, window: float | None = None) -> EncodedVideo:
        """Decodes and encodes a video file with the extractor that made this model's training features.

        Args:
            video: The file.
            window: As for `encode`.
        """
        if self.saved.features.get("extractor") is None:
            raise CaemError(
                f"This model was trained on {self.saved.features['name']}, which `caem extract` did not make, so "
                f"{video} cannot be encoded alike. Give that video's features of the same kind "
                f"({argument('features')})."
            )
        return self.encode(*self._extractor.features(video), window=window, source=str(video))

    @functools.cached_property
    def _extractor(self) -> Any:
        from caem_jax.encoders.extractor import SPEECH_KIND, Extractor, SpeechExtractor

        made_by = self.saved.features["extractor"]
        moved_to = self.saved.settings.data.video_encoder
        if made_by["kind"] == SPEECH_KIND:
            return SpeechExtractor(moved_to or made_by["model"], made_by["revision"])
        return Extractor.from_description(made_by, moved_to or None)

    def ground(
        self,
        features: Float[np.ndarray, "rows width"] | EncodedVideo,
        query: str,
        duration: float | None = None,
        top_k: int = 5,
        *,
        window: float | None = None,
    ) -> list[Moment]:
        """The best moments for a query, best first.

        Args:
            features: [rows, width], or a video that `encode` or `encode_file` gave.
            query: A sentence.
            duration: The video's length in seconds, which feature rows need.
            top_k: The most moments to give.
            window: As for `encode`.
        """
        return self.ground_many(features, [query], duration, top_k, window=window)[0]

    def ground_many(
        self,
        features: Float[np.ndarray, "rows width"] | EncodedVideo,
        queries: Sequence[str],
        duration: float | None = None,
        top_k: int = 5,
        *,
        window: float | None = None,
    ) -> list[list[Moment]]:
        """As `ground`, for several `queries` about one video. It returns a list of moments for each."""
        require_queries(queries, top_k)
        video = self._encoded(features, duration, window)
        if not len(queries):
            return []
        tops = (own.moments(video, self._ranking.nms, top_k)[0] for own in self._answer([video], queries, top_k))
        return [_as_moments(top) for top in tops]

    def ground_across(self, videos: Sequence[EncodedVideo], query: str, top_k: int = 5) -> list[list[Moment]]:
        """As `ground`, for several `videos` that `encode` gave. The scores of all their moments can be compared."""
        require_queries([query], top_k)
        if not videos:
            return []
        ((tops, presence, _),) = self._answer(videos, [query], top_k)
        ends = np.cumsum([len(video.windows) for video in videos])[:-1]
        parts = zip(videos, np.split(tops[:, 0], ends), np.split(window_weights(presence), ends), strict=True)
        return [
            _as_moments(merge_windows(own, weights, video, self._ranking.nms, top_k)) for video, own, weights in parts
        ]

    def presence(
        self, features: Float[np.ndarray, "rows width"] | EncodedVideo, query: str, duration: float | None = None
    ) -> float:
        """From 0 to 1, how likely the video holds the moment at all. The arguments are those of `ground`.

        `:aligned` and `:curves` learn it. A model that has not gives a number that only ranks videos.
        """
        (found,) = self._answer([self._encoded(features, duration, None)], [query], 1)
        return float(found.presence.max())

    def saliency(
        self, features: Float[np.ndarray, "rows width"] | EncodedVideo, query: str, duration: float | None = None
    ) -> Float[np.ndarray, " clips"]:
        """How well each whole clip of 2 seconds shows the query, as a score that only ranks the clips.

        The arguments are those of `ground`. A model with no saliency of its own derives one from its spans.
        """
        video = self._encoded(features, duration, None)
        (found,) = self._answer([video], [query], TOP_K)
        clips = whole_clips(video.duration)
        if found.saliency is None:
            return saliency_from_spans(found.moments(video, self._ranking.nms, TOP_K)[0], clips)
        return found.clip_saliency(video, clips)

    @property
    def reach_seconds(self) -> float:
        """The most footage that the model sees at once."""
        return self._windowing.seconds

    def _answer(self, videos: Sequence[EncodedVideo], queries: Sequence[str], top_k: int) -> list[WindowAnswers]:
        """For each query, over every window of the videos."""
        sentences = checked_sentences(self._text, queries)
        places = [(video, part) for video in videos for part in range(len(video.windows))]
        # Only two batch sizes and a few query lengths are ever compiled.
        total = len(queries) * len(places)
        size = 1 if total == 1 else BATCH

        def batch(first: int) -> WindowBatch:
            rows = np.arange(first, first + size)
            query, place = np.divmod(np.minimum(rows, total - 1), len(places))
            inputs, limits = batch_of(self._windowing.sampling, [places[number] for number in place])
            return rows[rows < total], (inputs, padded_text(self._text, sentences, query), limits)

        def network(video: AnyVideo, text: Text) -> Any:
            return jax.device_get(self._run(self._variables, video, text))  # NumPy ranks, so no top_k is compiled.

        rank = functools.partial(best_in_windows, self._ranking, top_k=max(top_k, TOP_K))
        batches = map(batch, range(0, total, size))
        return answer_windows(network, rank, [self._ranking.weight], batches, [len(places)] * len(queries))

    def analyse(
        self, features: Float[np.ndarray, "rows width"] | EncodedVideo, query: str, duration: float | None = None
    ) -> dict[str, Any]:
        """Score maps, offsets, embeddings and attention weights for one query; see docs/files.md."""
        video = self._whole(features, duration)
        inputs, _ = batch_of(self._windowing.sampling, [(video, 0)])
        words = padded_text(self._text, checked_sentences(self._text, [query]), np.zeros(1, int))
        arrays = jax.device_get(self._analyse(self._variables, inputs, words))
        attention = {name: module["weights"] for name, module in self.attention(video, [query])[0].items()}
        return {name: array[0] for name, array in arrays.items()} | {"attention": attention}

    def attention(
        self,
        features: Float[np.ndarray, "rows width"] | EncodedVideo,
        queries: Sequence[str],
        duration: float | None = None,
    ) -> list[dict[str, dict[str, Any]]]:
        """For each of the `queries` about one video, each module's `weights`, and the tokens' labels `from` and `to`.

        The other arguments are those of `ground`. See docs/files.md.
        """
        require_sentences(queries)
        video = self._whole(features, duration)
        if not len(queries):
            return []
        sentences = checked_sentences(self._text, queries)
        size = 1 if len(queries) == 1 else BATCH
        inputs, _ = batch_of(self._windowing.sampling, [(video, 0)] * size)
        found = []
        for rows in np.split(np.arange(len(queries)), range(size, len(queries), size)):
            words = padded_text(self._text, sentences, np.resize(rows, size))
            batch = jax.device_get(self._attend(self._variables, inputs, words))
            for slot, labels in enumerate(_word_labels(sentences, rows, words.vectors.shape[1])):
                weights = {name: array[slot] for name, array in batch.items()}
                found.append(labelled_attention(self._model.backbone, weights, int(inputs.length[0]), labels))
        return found

    def _whole(self, features: Any, duration: float | None) -> EncodedVideo:
        video = self._encoded(features, duration, None if isinstance(features, EncodedVideo) else duration)
        if len(video.windows) > 1:
            raise CaemError("Analysis is of one whole video. Give its rows and its duration.")
        return video

    def _encoded(self, features: Any, duration: float | None, window: float | None) -> EncodedVideo:
        if not isinstance(features, EncodedVideo):
            return self.encode(features, require_duration(features, duration), window=window)
        if window is not None:
            raise CaemError("This video is already encoded. Give the window to encode() instead.")
        return features


def _as_moments(top: Float[np.ndarray, "kept 3"]) -> list[Moment]:
    return [Moment(*moment) for moment in top.tolist()]


def padded_text(text: QueryVectors, sentences: Sentences, query: Int[np.ndarray, " batch"]) -> Text:
    return sentences.text(query, int(padded_length(sentences.lengths[query].max(), text.max_words)))


def _word_labels(sentences: Sentences, rows: Int[np.ndarray, " batch"], size: int) -> list[list[str]]:
    """What each place of `padded_text` holds. Padding has an empty label."""
    if sentences.words[1:]:
        return [[sentences.words[word] for word in ids] for ids in sentences.word_ids(rows, size)]
    places = ["SENTENCE", *(f"token {n}" for n in range(size - 1))]
    return [places[:length] + [""] * (size - length) for length in sentences.lengths[rows].tolist()]


def checked_sentences(text: QueryVectors, queries: Sequence[str]) -> Sentences:
    limit = text.max_words
    for query in queries:
        if not isinstance(query, str) or not (words := text.tokenise(query)):
            raise CaemError(f"The query {quoted(query)} has no words. Describe the moment in a sentence.")
        if len(words) > limit:
            warnings.warn(f"A query of {len(words)} words was cut to its first {limit}.", stacklevel=3)
        if unknown := text.unknown(words[:limit]):
            warnings.warn(f"These words have no vector, and count as blank: {some_of(unknown, 10)}.", stacklevel=3)
    warn_of_cut(text.too_long, queries)
    return text.sentences(queries)
