"""Grounding with no labels, from the similarity that an image-text encoder already knows."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.batch import Sampling, Video
from caem_jax.config.settings import RankingSettings
from caem_jax.data import pooling
from caem_jax.data.pooling import running_sums
from caem_jax.encoders.protocols import Directions, SentenceEncoder, require_same_width, warn_of_cut
from caem_jax.errors import CaemError, quoted
from caem_jax.inference.grounder import EncodedVideo, Moment
from caem_jax.inference.ranking import require_queries, require_seconds
from caem_jax.models import evidence
from caem_jax.models.evidence import USUAL_STEPS, LengthPrior
from caem_jax.readers.stores import as_rows
from caem_jax.spans import rank_moments, span_iou

STEPS_PER_MOMENT = 4
MOST_STEPS = 200_000


def pooled_steps(
    rows: Float[np.ndarray, "rows width"], duration: float, prior: LengthPrior
) -> Float[np.ndarray, "tokens width"]:
    """Equal parts of the video, less their mean. A long video has more, so that a typical moment covers several."""
    steps = max(USUAL_STEPS, min(math.ceil(STEPS_PER_MOMENT * duration / (prior.moment_seconds or 8)), len(rows)))
    if steps > MOST_STEPS:
        raise CaemError(f"A video of {duration:,.0f} s has over {MOST_STEPS:,} steps. Search it in parts.")
    tokens, _ = pooling.pool(running_sums(rows, False), Sampling("clips", steps))
    return tokens - tokens.mean(axis=0)


@functools.cache
def _agreements() -> Float[np.ndarray, "shifts lengths lengths"]:
    """Between a span and one that starts some steps away, which is the same anywhere in a video."""
    shift, other, own = np.ogrid[1 - USUAL_STEPS : USUAL_STEPS, 1 : USUAL_STEPS + 1, 1 : USUAL_STEPS + 1]
    others = np.stack(np.broadcast_arrays(shift, shift + other), axis=-1)
    return evidence.agreement(span_iou(others, np.stack([0 * own, own], axis=-1)))


def ranked_spans(
    tokens: Float[np.ndarray, "tokens width"],
    direction: Float[np.ndarray, " width"],
    duration: float,
    prior: LengthPrior,
    top_k: int,
    nms: float = RankingSettings.nms,
) -> Float[np.ndarray, "ranks 3"]:
    """The best moments in seconds, with their scores. `tokens` are those of `pooled_steps`."""
    steps = len(tokens)
    curve = evidence.standardised(tokens @ direction) + evidence.CHANGE_SHARE * evidence.change_curve(tokens)
    sums = np.concatenate([[0], np.cumsum(curve / evidence.TEMPERATURE, dtype=np.float64)])
    start, length = np.meshgrid(np.arange(steps), np.arange(1, USUAL_STEPS + 1), indexing="ij")
    fits = start + length <= steps
    logits = (sums.take(start + length, mode="clip") - sums[start]) / np.sqrt(length)
    logits = np.where(fits, logits - 0.5 * prior.deviations(length * duration / steps) ** 2, -np.inf)
    chances = np.exp(logits - logits.max())
    padded = np.pad(chances / chances.sum(), ((USUAL_STEPS - 1, USUAL_STEPS - 1), (0, 0)))
    votes = np.zeros(logits.shape)
    for shift, agree in enumerate(_agreements()):
        votes += padded[shift : shift + steps] @ agree
    spans = np.stack([start, start + length], axis=-1)[fits] / steps
    return rank_moments(spans[None], votes[fits][None], np.array([duration]), nms, top_k)[0]


class ZeroShot:
    """Answers queries about videos with no labels and no training. Its methods are those of `Grounder`.

    Args:
        encoder: The CLIP, SigLIP or SigLIP 2 model that made the features, as a hub name or a folder, or a
            `SentenceEncoder` of your own whose sentence vectors lie in the features' space.
        moment_seconds: How long a typical moment lasts. Moments up to eight times as long can be found.
        moment_spread: The standard deviation of the logarithm of a moment's length.
        revision: The hub commit or the folder's checksum that the encoder must have.

    Example:
        zero_shot = caem_jax.ZeroShot("google/siglip2-base-patch16-224")
        best = zero_shot.ground(zero_shot.encode_file("clip.mp4"), "a car turns left")[0]
    """

    def __init__(
        self,
        encoder: str | SentenceEncoder,
        *,
        moment_seconds: float = 8.0,
        moment_spread: float = 0.4,
        revision: str | None = None,
    ) -> None:
        self._prior = LengthPrior(
            moment_seconds=require_seconds(moment_seconds, "typical length of a moment"),
            moment_spread=require_seconds(moment_spread, "spread of that length"),
        )
        self._pretrained = (encoder, revision) if isinstance(encoder, str) else None
        self._name = encoder if isinstance(encoder, str) else type(encoder).__name__
        if isinstance(encoder, str):
            from caem_jax.encoders.loading import load_text_encoder

            encoder = load_text_encoder(encoder, revision)
        self._directions = Directions(encoder)

    def encode(self, features: Any, duration: float, *, source: str = "The features") -> EncodedVideo:
        """Pools a video of any length once, for any number of queries.

        Args:
            features: [rows, width], of the encoder's own vision tower. The rows span the video evenly.
            duration: The video's length in seconds.
            source: What to call the features in a message.
        """
        rows = as_rows(features, source)
        duration = require_seconds(duration, "duration")
        require_same_width(self._name, self._directions.width, source, rows.shape[1])
        tokens = pooled_steps(rows, duration, self._prior)
        return EncodedVideo(duration, np.array([[0, duration]]), Video(tokens[None], np.array([len(tokens)])))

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
        """The best moments for a query, best first.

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
        for query in queries:
            if not isinstance(query, str) or not any(character.isalnum() for character in query):
                raise CaemError(f"The query {quoted(query)} has no words. Describe the moment in a sentence.")
        is_encoded = isinstance(features, EncodedVideo)
        video = features if is_encoded else self.encode(features, require_seconds(duration, "duration"))
        warn_of_cut(self._directions.too_long, queries)
        tops = (
            ranked_spans(video.inputs.tokens[0], direction, video.duration, self._prior, top_k)
            for direction in (self._directions.encode(queries).sentence if len(queries) else ())
        )
        return [[Moment(*moment) for moment in top[~np.isnan(top[:, 0])].tolist()] for top in tops]
