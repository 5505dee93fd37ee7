"""Grounding with no labels, from the similarity that an image-text encoder already knows."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.batch import Video
from caem_jax.config.settings import RankingSettings
from caem_jax.encoders.protocols import SentenceEncoder
from caem_jax.encoders.queries import EncodedQuery, QueryReader, require_same_width, require_sentences, warn_of_cut
from caem_jax.errors import CaemError
from caem_jax.inference.grounder import EncodedVideo, Moment
from caem_jax.inference.moments import Curve, LengthHint, MatchScale
from caem_jax.inference.ranking import require_duration, require_queries, require_seconds
from caem_jax.metrics import CLIP_SECONDS, whole_clips
from caem_jax.readers.stores import as_rows


class Similarity:
    """One query's similarity with one video's rows. `ZeroShot` and evaluation both read their answers off it."""

    def __init__(
        self,
        rows: Float[np.ndarray, "rows width"],
        duration: float,
        query: EncodedQuery,
        hint: LengthHint,
        scale: MatchScale,
    ) -> None:
        self._curve = Curve.of(rows, query, duration / len(rows), hint, scale)
        self._duration = duration
        self._scale = scale

    def moments(self, top_k: int, nms: float = RankingSettings.nms) -> list[Moment]:
        """In seconds. Other readings of a moment's ends follow it, if they overlap it by no more than `nms`."""
        rows = self._curve.rows
        duration = self._duration
        found = self._curve.moments(nms)
        return [
            Moment(start * duration / rows, min(end * duration / rows, duration), float(self._scale.score(height)))
            for start, end, height, _ in itertools.islice(found, top_k)
        ]

    def saliency(self, clips: int) -> Float[np.ndarray, " clips"]:
        """The curve at the middle of each clip."""
        row_middles = (np.arange(self._curve.rows) + 0.5) * self._duration / self._curve.rows
        return self._scale.score(np.interp((np.arange(clips) + 0.5) * CLIP_SECONDS, row_middles, self._curve.by_row()))

    def presence(self) -> float:
        return float(self._scale.score(self._curve.best))

    def unseen(self) -> tuple[str, ...]:
        return next(self._curve.moments()).unseen


class ZeroShot:
    """Answers queries about videos with no labels and no training. It has the methods of `Grounder` but `analyse`.

    Args:
        encoder: The CLIP, SigLIP or SigLIP 2 model that made the features, as a hub name or a folder, or a
            `SentenceEncoder` of your own whose sentence vectors lie in the features' space.
        moment_seconds: A hint: how long a typical moment lasts. Without it, the evidence decides.
        moment_spread: A hint: the standard deviation of the logarithm of a moment's length.
        revision: The hub commit or the folder's checksum that the encoder must have.

    Example:
        zero_shot = caem_jax.ZeroShot("google/siglip2-base-patch16-224")
        best = zero_shot.ground(zero_shot.encode_file("clip.mp4"), "a car turns left")[0]
    """

    def __init__(
        self,
        encoder: str | SentenceEncoder,
        *,
        moment_seconds: float | None = None,
        moment_spread: float | None = None,
        revision: str | None = None,
    ) -> None:
        self._hint = LengthHint(
            None if moment_seconds is None else require_seconds(moment_seconds, "typical length of a moment"),
            None if moment_spread is None else require_seconds(moment_spread, "spread of that length"),
        )
        self._pretrained = (encoder, revision) if isinstance(encoder, str) else None
        self._name = encoder if isinstance(encoder, str) else type(encoder).__name__
        if isinstance(encoder, str):
            from caem_jax.encoders.loading import load_text_encoder

            encoder = load_text_encoder(encoder, revision)
        self._reader = QueryReader(encoder)

    def encode(self, features: Any, duration: float, *, source: str = "The features") -> EncodedVideo:
        """Checks a video of any length once, for any number of queries.

        Args:
            features: [rows, width], of the encoder's own vision tower. The rows span the video evenly.
            duration: The video's length in seconds.
            source: What to call the features in a message.
        """
        rows = as_rows(features, source)
        duration = require_seconds(duration, "duration")
        require_same_width(self._name, self._reader.directions.width, source, rows.shape[1])
        return EncodedVideo(duration, np.array([[0, duration]]), Video(rows[None], np.array([len(rows)])))

    def encode_file(self, video: files.PathLike) -> EncodedVideo:
        """Decodes the file `video`, and encodes one frame a second."""
        return self.encode(*self._extractor.features(video), source=str(video))

    @functools.cached_property
    def _extractor(self) -> Any:
        from caem_jax.encoders.extractor import Extractor

        if self._pretrained is None:
            raise CaemError(f"{self._name} encodes only text. Give the video's features, or a pretrained encoder.")
        return Extractor(self._pretrained[0], revision=self._pretrained[1])

    def ground(self, features: Any, query: str, duration: float | None = None, top_k: int = 5) -> list[Moment]:
        """The best moments for a query, best first. Other readings of a moment's ends may overlap it.

        Args:
            features: [rows, width], or a video that `encode` or `encode_file` gave.
            query: A sentence.
            duration: The video's length in seconds, which feature rows need.
            top_k: The most moments to give.
        """
        return self.ground_many(features, [query], duration, top_k)[0]

    def ground_many(
        self, features: Any, queries: Sequence[str], duration: float | None = None, top_k: int = 5
    ) -> list[list[Moment]]:
        """As `ground`, for several `queries` about one video. It returns a list of moments for each."""
        require_queries(queries, top_k)
        video = self._encoded(features, duration)
        return [each.moments(top_k) for each in self._similarities([video], queries)]

    def ground_across(self, videos: Sequence[EncodedVideo], query: str, top_k: int = 5) -> list[list[Moment]]:
        """As `ground`, for several `videos` that `encode` gave. The scores of all their moments can be compared."""
        require_queries([query], top_k)
        return [each.moments(top_k) for each in self._similarities(videos, [query])]

    def saliency(self, features: Any, query: str, duration: float | None = None) -> Float[np.ndarray, " clips"]:
        """How well each whole clip of 2 seconds shows the query. The arguments are those of `ground`."""
        video = self._encoded(features, duration)
        (similarity,) = self._similarities([video], [query])
        return similarity.saliency(whole_clips(video.duration))

    def presence(self, features: Any, query: str, duration: float | None = None) -> float:
        """From 0 to 1: how likely the video holds the moment at all. The arguments are those of `ground`.

        If the encoder `has_level`, 0.5 and more is a match. Otherwise it only ranks videos. It is not calibrated.
        """
        (similarity,) = self._similarities([self._encoded(features, duration)], [query])
        return similarity.presence()

    def unseen(self, features: Any, query: str, duration: float | None = None) -> tuple[str, ...]:
        """The words that the best moment does not bear out, where it matches the rest. The arguments are `ground`'s."""
        (similarity,) = self._similarities([self._encoded(features, duration)], [query])
        return similarity.unseen()

    @property
    def has_level(self) -> bool:
        """Whether the similarity at which a match begins is known for this encoder, as it is for the default one."""
        return self._reader.encoder.match_level is not None

    def _encoded(self, features: Any, duration: float | None) -> EncodedVideo:
        if isinstance(features, EncodedVideo):
            return features
        return self.encode(features, require_duration(features, duration))

    def _similarities(self, videos: Sequence[EncodedVideo], queries: Sequence[str]) -> Iterator[Similarity]:
        """Of each query with each video, on one scale for all the videos."""
        require_sentences(queries)
        warn_of_cut(self._reader.too_long, queries)
        for query in self._reader.read(queries):
            scale = MatchScale.of(query, sum(video.duration for video in videos))
            for video in videos:
                yield Similarity(np.asarray(video.inputs.tokens[0]), video.duration, query, self._hint, scale)
