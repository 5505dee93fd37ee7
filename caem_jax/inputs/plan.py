"""A plan: all that is decided about a batch before any feature is read."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from caem_jax.batch import Labels
from caem_jax.inputs.masking import mask_slots
from caem_jax.inputs.tca import Edits


class Examples(NamedTuple):
    """The words and labels of a batch. Every array has the examples first, and v counts the views of a video."""

    words: Int[Any, "b l"]  # rows of the text table; 0 pads
    word_count: Int[Any, " b"]
    masked: Int[Any, "b k"]
    word_class: Int[Any, "b k"]
    moment: Float[Any, "b v 2"]
    weight: Float[Any, "b v"]
    video_id: Int[Any, " b"]
    event_id: Int[Any, " b"]
    seconds: Float[Any, "b v"]

    def labels(self) -> Labels:
        return Labels(self.moment.swapaxes(0, 1), self.weight.T, self.video_id, self.event_id, self.word_class)

    def shortened(self, size: int) -> "Examples":
        """With less padding: `size` places for words."""
        slots = mask_slots(size)
        return self._replace(
            words=self.words[:, :size], masked=self.masked[:, :slots], word_class=self.word_class[:, :slots]
        )


class Plan(NamedTuple):
    """The last view of a video is its edit. With two branches, the first is the video as it is."""

    examples: Examples
    edits: Edits
    is_edited: Bool[np.ndarray, " b"]
    videos: Int[np.ndarray, "b 2"]  # the example's own, and the one that its edit borrows from, or else its own again
