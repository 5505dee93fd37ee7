"""Grounder: answers queries about videos from a model folder."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.batch import AnyVideo, Text, Video
from caem_jax.data import pooling
from caem_jax.data.pooling import running_sums
from caem_jax.data.vocabulary import Sentences, padded_length
from caem_jax.encoders.protocols import warn_of_cut
from caem_jax.errors import CaemError, quoted, some_of
from caem_jax.inference.ranking import require_queries, require_seconds, top_seconds
from caem_jax.models.counterfactual import analyse_batch, attention_weights
from caem_jax.readers.stores import as_rows
from caem_jax.spans import suppress
from caem_jax.storage.model_folder import SavedModel, load_model, restore_model

BATCH = 16
LONG_VIDEO = 3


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


@dataclasses.dataclass(frozen=True)
class EncodedVideo:
    """A video pooled for one model by `Grounder.encode`: whole, or in w overlapping windows of equal length.

    Attributes:
        duration: The video's length in seconds.
        windows: [w, 2], each window's start and end in seconds.
        inputs: The windows' tokens, as a `Video` of batch w.
    """

    duration: float
    windows: Float[np.ndarray, "windows 2"]
    inputs: Video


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
        self._propose = jax.jit(functools.partial(self._model.apply, method="propose"))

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
        return cls(load_model(folder).changed(changes))

    def encode(
        self,
        features: Float[np.ndarray, "rows width"],
        duration: float,
        *,
        window: float | None = None,
        source: str = "The features",
    ) -> EncodedVideo:
        """Pools a video once, for any number of queries.

        Args:
            features: [rows, width], of the kind that the model was trained on. The rows span the video evenly.
            duration: The video's length in seconds.
            window: If given, the video is searched in parts of this many seconds, which overlap by half.
            source: What to call the features in a message.
        """
        rows = as_rows(features, source)
        self.saved.require_width(rows.shape[1], source)
        duration = require_seconds(duration, "duration")
        if window is not None and require_seconds(window, "window") < duration:
            if window < 2 * duration / len(rows):
                raise CaemError(
                    f"A window of {window:g} s holds under two feature rows. "
                    f"Give {2 * duration / len(rows):.3g} s or more."
                )
            size = round(len(rows) * window / duration)
            firsts = (
                np.linspace(0, len(rows) - size, math.ceil((len(rows) - size) / (size / 2)) + 1).round().astype(int)
            )
        else:
            size = len(rows)
            firsts = np.zeros(1, int)
            longest = self.saved.features.get("longest_video")
            if window is None and longest and duration > LONG_VIDEO * longest:
                warnings.warn(
                    f"This video lasts {duration:.0f} s, and the longest in training {longest:.0f} s. "
                    f"Short events may be missed; search it in parts with --window={longest:.0f} (window= in Python).",
                    stacklevel=2,
                )
        sums = (running_sums(rows[first : first + size], self.saved.settings.data.center) for first in firsts)
        tokens, lengths = zip(*(pooling.pool(part, self._model.backbone.sampling) for part in sums), strict=True)
        windows = np.column_stack([firsts, firsts + size]) / len(rows) * duration
        return EncodedVideo(duration, windows, Video(np.stack(tokens), np.array(lengths, np.int32)))

    def encode_file(self, video: files.PathLike, *, window: float | None = None) -> EncodedVideo:
        """Decodes and encodes a video file with the extractor that made this model's training features.

        Args:
            video: The file.
            window: As for `encode`.
        """
        if self.saved.features.get("extractor") is None:
            raise CaemError(
                f"This model was trained on {self.saved.features['name']}, which `caem extract` did not make, "
                f"so {video} cannot be encoded alike. Give that video's features of the same kind (--features)."
            )
        return self.encode(*self._extractor.features(video), window=window, source=str(video))

    @functools.cached_property
    def _extractor(self) -> Any:
        from caem_jax.encoders.extractor import Extractor

        moved_to = self.saved.settings.data.video_encoder
        return Extractor.from_description(self.saved.features["extractor"], moved_to or None)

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
        sentences = self._sentences(queries)
        count = len(video.windows)
        # Only two batch sizes and a few query lengths are ever compiled.
        total = len(queries) * count
        found = []
        size = 1 if total == 1 else BATCH
        for first in range(0, total, size):
            query, part = np.divmod(np.minimum(np.arange(first, first + size), total - 1), count)
            branches = jax.device_get(self._propose(self._variables, *self._inputs(video, part, sentences, query)))
            start, end = video.windows[part].T
            top = top_seconds(self._ranking, branches, end - start, top_k)
            top[..., :2] = np.minimum(top[..., :2] + start[:, None, None], video.duration)
            found.append(top)
        merged = np.concatenate(found)[:total].reshape(len(queries), -1, 3)
        if count > 1:
            merged = suppress(merged[..., :2], merged[..., 2], self._ranking.nms, top_k)
        return [[Moment(*moment) for moment in top[~np.isnan(top[:, 0])].tolist()] for top in merged]

    def analyse(
        self, features: Float[np.ndarray, "rows width"] | EncodedVideo, query: str, duration: float | None = None
    ) -> dict[str, Any]:
        """Score maps, offsets, embeddings and attention weights for one query; see docs/files.md."""
        video = self._encoded(features, duration, None)
        if len(video.windows) > 1:
            raise CaemError("Analysis is of one whole video. Encode it without a window.")
        only = np.zeros(1, int)
        inputs = self._inputs(video, only, self._sentences([query]), only)
        arrays, attention = jax.device_get(self._analyse(self._variables, *inputs))
        return {name: array[0] for name, array in arrays.items()} | {"attention": attention}

    @functools.cached_property
    def _analyse(self) -> Any:
        model = self._model
        caf = self._ranking
        return jax.jit(
            lambda *given: (
                analyse_batch(model, caf.weight, caf.offsets, *given),
                attention_weights(model, *given),
            )
        )

    def _encoded(self, features: Any, duration: float | None, window: float | None) -> EncodedVideo:
        if not isinstance(features, EncodedVideo):
            return self.encode(features, require_seconds(duration, "duration"), window=window)
        if window is not None:
            raise CaemError("This video is already encoded. Give the window to encode() instead.")
        return features

    def _inputs(
        self, video: EncodedVideo, part: np.ndarray, sentences: Sentences, query: np.ndarray
    ) -> tuple[AnyVideo, Text]:
        size = int(padded_length(sentences.lengths[query].max(), self._text.max_words))
        seconds = np.diff(video.windows[part])[:, 0].astype(np.float32)
        chosen = self._model.backbone.sampling.video(video.inputs.tokens[part], video.inputs.length[part], seconds)
        return chosen, sentences.text(query, size)

    def _sentences(self, queries: Sequence[str]) -> Sentences:
        limit = self._text.max_words
        for query in queries:
            if not isinstance(query, str) or not (words := self._text.tokenise(query)):
                raise CaemError(f"The query {quoted(query)} has no words. Describe the moment in a sentence.")
            if len(words) > limit:
                warnings.warn(f"A query of {len(words)} words was cut to its first {limit}.", stacklevel=3)
            if unknown := self._text.unknown(words[:limit]):
                warnings.warn(f"These words have no vector, and count as blank: {some_of(unknown, 10)}.", stacklevel=3)
        warn_of_cut(self._text.too_long, queries)
        return self._text.sentences(queries)
