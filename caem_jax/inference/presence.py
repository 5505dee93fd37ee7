"""Whether a moment is there at all: one scale from 0 to 1 for similarities, on which a match begins at a half."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from caem_jax.encoders.protocols import SentenceEncoder

CONFIDENT = 0.5
_WIDTH = 0.05  # the lead in similarity that scores 0.85
_SHORT_CLIP_SECONDS = 15
# The best of more frames is higher by chance. The rise stops at the most footage on which it was checked.
_RISE = 0.01
_MOST_CLIPS = 300
_UNKNOWN_WORDS_RISE = 0.2  # Nonsense lies close to the generic sentences, so its direction points anywhere.
# For the default encoders. docs/results.md says how these were chosen.
_EXAMPLE_LEVEL = 0.82
_SPEECH_LEVEL = 0.48  # in five minutes of talk
_SPEECH_RISE = 0.02
_MOST_TALKS = 120


class MatchScale(NamedTuple):
    """`level` is the similarity that scores a half. Unless it `is_measured`, scores only rank."""

    level: float = 0.0
    is_measured: bool = False

    @classmethod
    def of(cls, encoder: SentenceEncoder, query: str, seconds: float) -> "MatchScale":
        """For a query that is looked for in so many seconds of footage."""
        if encoder.match_level is None:
            return cls()
        clips = min(max(seconds / _SHORT_CLIP_SECONDS, 1), _MOST_CLIPS)
        doubt = 0 if encoder.knows_words(query) else _UNKNOWN_WORDS_RISE
        return cls(encoder.match_level + _RISE * math.log(clips) + doubt, is_measured=True)

    @classmethod
    def of_example(cls) -> "MatchScale":
        """For a frame's row as the query."""
        return cls(_EXAMPLE_LEVEL, is_measured=True)

    @classmethod
    def of_speech(cls, seconds: float, is_default_encoder: bool) -> "MatchScale":
        """For so many seconds of talk. Another encoder borrows the level, so that its scores can join a list."""
        talks = min(max(seconds / 300, 1), _MOST_TALKS)
        return cls(_SPEECH_LEVEL + _SPEECH_RISE * math.log(talks), is_default_encoder)

    def score(self, similarity: Float[np.ndarray, "*shape"] | float) -> Float[np.ndarray, "*shape"]:
        """It nears its ends slowly, so that an encoder with large similarities keeps their order."""
        lead = np.asarray(similarity, np.float64) - self.level
        return np.asarray(0.5 + 0.5 * lead / np.hypot(lead, _WIDTH))

    def is_confident(self, score: float) -> bool | None:
        return score >= CONFIDENT if self.is_measured else None
