"""The one path from batches of windows to each query's answers, which `Grounder` and evaluation both take."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from caem_jax.batch import AnyVideo, Text
from caem_jax.inference.ranking import merge_windows, saliency_of_clips, window_weights
from caem_jax.inference.windows import EncodedVideo, WindowLayout
from caem_jax.metrics import CLIP_SECONDS
from caem_jax.paper.caf import mixed

# A batch's indices among all windows, and its video, text and limits. A padded batch has fewer indices than rows.
WindowBatch = tuple[Int[np.ndarray, " _"], tuple[AnyVideo, Text, Any]]


class WindowAnswers(NamedTuple):
    """What each window says of its query."""

    tops: Float[np.ndarray, "windows lambdas ranks 3"]
    presence: Float[np.ndarray, " windows"]
    saliency: Float[np.ndarray, "windows parts"] | None  # at the first λ

    def only(self, rows: Any) -> "WindowAnswers":
        return WindowAnswers(
            self.tops[rows], self.presence[rows], None if self.saliency is None else self.saliency[rows]
        )

    def moments(self, layout: WindowLayout | EncodedVideo, nms: float, top_k: int) -> list[Float[np.ndarray, "_ 3"]]:
        """The video's best moments in seconds, for each λ."""
        weights = window_weights(self.presence)
        return [merge_windows(tops, weights, layout, nms, top_k) for tops in self.tops.swapaxes(0, 1)]

    def clip_saliency(self, layout: WindowLayout | EncodedVideo, clips: int) -> Float[np.ndarray, " clips"]:
        assert self.saliency is not None
        edges = CLIP_SECONDS * np.arange(clips + 1.0)
        return saliency_of_clips(self.saliency, window_weights(self.presence), layout, edges)


def answer_windows(
    network: Callable[..., Any],
    rank: Callable[..., Any],
    lambdas: Sequence[float],
    batches: Iterable[WindowBatch],
    counts: Sequence[int],
) -> list[WindowAnswers]:
    """For each query, of which `counts` gives the number of windows. The batches hold each window once, in any order.

    `network(video, text)` is `Counterfactual.answer`, and `rank(branches, λ, limits)` is `best_in_windows`.
    """

    def of_batch(video: AnyVideo, text: Text, limits: Any) -> tuple[list[Any], Any, Any]:
        branches, presence, saliency = network(video, text)
        return [rank(branches, weight, limits) for weight in lambdas], presence, saliency

    indices = []
    parts = []
    for rows, (tops, presence, saliency) in run_batches(of_batch, batches):
        curves = None if saliency is None else np.asarray(mixed(saliency, lambdas[0]))
        indices.append(rows)
        parts.append(WindowAnswers(np.stack(tops, axis=1), presence, curves).only(slice(len(rows))))
    joined = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    order = np.argsort(np.concatenate(indices))
    return [joined.only(rows) for rows in np.split(order, np.cumsum(counts)[:-1])]


def run_batches(function: Callable[..., Any], batches: Iterable[WindowBatch]) -> Iterator[tuple[np.ndarray, Any]]:
    """Fetches a batch's results only once the next batch is queued, so that the devices do not wait."""
    queued = []
    for rows, batch in batches:
        queued.append((rows, function(*batch)))
        if len(queued) > 1:
            yield jax.device_get(queued.pop(0))
    yield from jax.device_get(queued)
