"""The arrays that pass from the host pipeline to a model. Times are fractions of the video.

Axes: v views of a video (one a branch), b batch, t tokens, l words, k masked words.
"""

import dataclasses
from typing import Any, Literal, NamedTuple

from jaxtyping import Float, Int, Integer

CHARACTERS_PER_WORD = 16
ALPHABET_SIZE = 256


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How a backbone wants feature rows pooled into tokens.

    Attributes:
        kind: With "clips", tokens are equal parts of the video. With "padded", each row is a token, and parts are
            pooled only when the rows are too many. With "instants", token k is the mean around the instant
            k / (tokens - 1), and "release" reaches the same instants through the authors' bins.
        tokens: How many tokens a video has, padding included.
        timed: Whether the encoder gets a `TimedVideo`, which also tells how long each video lasts.
    """

    kind: Literal["instants", "release", "clips", "padded"]
    tokens: int
    timed: bool = False

    def video(self, tokens: Any, length: Any, seconds: Any) -> "Video | TimedVideo":
        """The encoder's input: `tokens` and `length`, and `seconds` if the sampling is timed."""
        return TimedVideo(tokens, length, seconds) if self.timed else Video(tokens, length)


class Video(NamedTuple):
    """The videos that an encoder reads.

    Attributes:
        tokens: [b, t, d], means of unit-length feature rows.
        length: [b], how many tokens are not padding.
    """

    tokens: Float[Any, "*v b t d"]
    length: Int[Any, "*v b"]


class TimedVideo(NamedTuple):
    """A `Video` with its duration, for a backbone whose `Sampling` is timed.

    Attributes:
        tokens: [b, t, d], means of unit-length feature rows.
        length: [b], how many tokens are not padding.
        seconds: [b], how long each video lasts, after any edit.
    """

    tokens: Float[Any, "*v b t d"]
    length: Int[Any, "*v b"]
    seconds: Float[Any, "*v b"]


AnyVideo = Video | TimedVideo


class Text(NamedTuple):
    """The queries that an encoder reads.

    Attributes:
        vectors: [b, l, e], padded with zeros. For whole sentences, place 0 holds the sentence's vector.
        length: [b], how many places are not padding.
        characters: [b, l, 16], each word's UTF-8 bytes, padded with 0.
        masked: [b, k], the places of the words to hide for a masked-word loss, padded with -1.
    """

    vectors: Float[Any, "b l e"]
    length: Int[Any, " b"]
    characters: Integer[Any, "b l n"]
    masked: Int[Any, "b k"]


class Labels(NamedTuple):
    """The truth about a batch. Where it covers all branches, `moment` and `weight` have a leading axis v.

    Attributes:
        moment: [b, 2], start and end as fractions of the video that the branch saw.
        weight: [b], each example's weight, which the trainer applies.
        video_id: [b], equal for examples of one video.
        event_id: [b], equal for examples of one moment in one video.
        word_class: [b, k], the class of each masked word, padded with -1.
    """

    moment: Float[Any, "*v b 2"]
    weight: Float[Any, "*v b"]
    video_id: Int[Any, " b"]
    event_id: Int[Any, " b"]
    word_class: Int[Any, "b k"]


class Batch(NamedTuple):
    video: AnyVideo
    text: Text
    labels: Labels
