"""The arrays that pass from the host pipeline to a model. Times are fractions of the video.

The axis `views` has one view of a video for each branch, and `masked` counts a query's masked words.
"""

import dataclasses
from typing import Any, Literal, NamedTuple

from jaxtyping import Bool, Float, Int, Integer

CHARACTERS_PER_WORD = 16
ALPHABET_SIZE = 256


class Footage(NamedTuple):
    """What the training labels tell about moments and the footage around them. Times are seconds."""

    moment_seconds: float = 8.0  # the median
    moment_spread: float = 0.4  # the standard deviation of the logarithm of their lengths
    longest_moment: float = 0.0
    window: float = 0.0  # the least that is seen at once, or 0 where videos are seen whole
    cut: float = 0.0  # A larger jump between rows is a cut.


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The dimensions that come from the data."""

    feature_width: int
    word_width: int
    word_classes: int
    footage: Footage = Footage()  # noqa: RUF009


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
        tokens: [batch, tokens, width], means of unit-length feature rows.
        length: [batch], how many tokens are not padding.
    """

    tokens: Float[Any, "*views batch tokens width"]
    length: Int[Any, "*views batch"]


class TimedVideo(NamedTuple):
    """A `Video` with its duration, for a backbone whose `Sampling` is timed.

    Attributes:
        tokens: [batch, tokens, width], means of unit-length feature rows.
        length: [batch], how many tokens are not padding.
        seconds: [batch], how long each video lasts, after any edit.
    """

    tokens: Float[Any, "*views batch tokens width"]
    length: Int[Any, "*views batch"]
    seconds: Float[Any, "*views batch"]


AnyVideo = Video | TimedVideo


class Text(NamedTuple):
    """The queries that an encoder reads.

    Attributes:
        vectors: [batch, words, embedding], padded with zeros. For whole sentences, place 0 holds the sentence's vector.
        length: [batch], how many places are not padding.
        characters: [batch, words, 16], each word's UTF-8 bytes, padded with 0.
        masked: [batch, masked], the places of the words to hide for a masked-word loss, padded with -1.
    """

    vectors: Float[Any, "batch words embedding"]
    length: Int[Any, " batch"]
    characters: Integer[Any, "batch words characters"]
    masked: Int[Any, "batch masked"]


class Labels(NamedTuple):
    """The truth about a batch. Where it covers all branches, what depends on the video has an axis of views.

    Attributes:
        moment: [batch, 2], start and end as fractions of the video that the branch saw. Both are 0 where
            `tca.absent` has removed the moment, and such an example has no weight. Of several, it is a random one.
        weight: [batch], each example's weight, which the trainer applies.
        video_id: [batch], equal for examples of one video.
        event_id: [batch], equal for examples of one moment in one video.
        word_class: [batch, masked], the class of each masked word, padded with -1.
        further: [batch, further, 2], the query's other moments, padded with (0, 0). None if no query has any.
        saliency: [batch, tokens], from 0 to 1, for equal parts of the video. None if the data has no such labels.
    """

    moment: Float[Any, "*views batch 2"]
    weight: Float[Any, "*views batch"]
    video_id: Int[Any, " batch"]
    event_id: Int[Any, " batch"]
    word_class: Int[Any, "batch masked"]
    further: Float[Any, "*views batch further 2"] | None = None
    saliency: Float[Any, "*views batch parts"] | None = None

    @property
    def moments(self) -> Float[Any, "*views batch moments 2"]:
        """`moment`, and then the `further` ones."""
        first = self.moment[..., None, :]
        return first if self.further is None else first.__array_namespace__().concatenate([first, self.further], -2)

    @property
    def is_moment(self) -> Bool[Any, "*views batch moments"]:
        """Which of the `moments` are not padding."""
        return self.moments[..., 1] > 0

    @property
    def present(self) -> Bool[Any, "*views batch"]:
        """Whether the video that the branch saw holds the moment."""
        return self.moment[..., 1] > 0


def by_view(of_views: Any, of_batch: Any) -> Labels:
    """A value for each field of `Labels`, by whether it has an axis of views."""
    return Labels(of_views, of_views, of_batch, of_batch, of_batch, of_views, of_views)


class Batch(NamedTuple):
    video: AnyVideo
    text: Text
    labels: Labels
