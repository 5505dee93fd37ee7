"""The arrays that pass from the host pipeline to a model. Times are fractions of the video.

Axes: v views of a video (one a branch), b batch, t tokens, l words, k masked words.
"""

import dataclasses
from typing import Any, Literal, NamedTuple

from jaxtyping import Float, Int

CHARACTERS_PER_WORD = 16
ALPHABET_SIZE = 256


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How a backbone wants feature rows pooled into `tokens` tokens.

    instants: token k is the mean around the instant k / (tokens - 1).
    release: the same instants, through the authors' bins.
    clips: equal parts of the video.
    padded: one token a row, and equal parts only when the rows are too many.
    """

    kind: Literal["instants", "release", "clips", "padded"]
    tokens: int


class Video(NamedTuple):
    tokens: Float[Any, "*v b t d"]
    length: Int[Any, "*v b"]


class Text(NamedTuple):
    vectors: Float[Any, "b l e"]
    length: Int[Any, " b"]
    characters: Int[Any, "b l n"]  # UTF-8 bytes; 0 pads
    masked: Int[Any, "b k"]  # places of the words to hide; -1 pads


class Labels(NamedTuple):
    moment: Float[Any, "*v b 2"]
    weight: Float[Any, "*v b"]
    video_id: Int[Any, " b"]
    event_id: Int[Any, " b"]
    word_class: Int[Any, "b k"]  # of each masked word; -1 pads


class Batch(NamedTuple):
    video: Video
    text: Text
    labels: Labels
