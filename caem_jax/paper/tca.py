"""Section 3.2: Temporal Counterfactual Augmentation (TCA) edits a video so that its event happens later.

Times are fractions of a video. A cut may fall inside a feature row, so a label moves by exactly what its footage
moved. The rule runs on NumPy arrays in the trainer's pipeline, and on JAX arrays in `tca`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, Real

from caem_jax.errors import CaemError, require_shapes
from caem_jax.paper.layers import length_mask, unit_length

LONG_EVENT = 0.5
LATEST_END = 1.5
PIECES = 4
NEGLIGIBLE = 1e-12

Moments = Float[Any, "batch 2"]
Features = Real[Any, "batch longest width"]
Counts = Int[Any, " batch"]


class Piece(NamedTuple):
    """A stretch of footage in an edited video. Each field is one value, or [batch] for a batch.

    Attributes:
        start: Where the footage begins, as a fraction of its own video.
        end: Where it ends.
        share: The fraction of the edited video that it fills. Footage is sped up or slowed down to fit.
        borrowed: Whether it comes from the other video.
    """

    start: Any
    end: Any
    share: Any
    borrowed: Any = False


WHOLE_VIDEO = (Piece(0.0, 1.0, 1.0),)


class Edits(NamedTuple):
    """Edited videos, each as the same number p of pieces. `Edits.of(pieces, moment)` makes them.

    Attributes:
        pieces: [batch, pieces, 3], the start, end and share of each `Piece`. A piece that is not needed has no share.
        borrowed: [batch, pieces], whether the piece is of the other video.
        moment: [batch, 2], the label in the edited video. NaN leaves that example as it is.
        stretch: [batch], the edited video's length over the original's.
    """

    pieces: Float[Any, "batch pieces 3"]
    borrowed: Bool[Any, "batch pieces"]
    moment: Moments
    stretch: Float[Any, " batch"]

    @classmethod
    def of(cls, pieces: Sequence[Piece], moment: Moments, stretch: Any = 1.0) -> "Edits":
        """Edits from up to four pieces in their order, whose shares add up to 1."""
        if len(pieces) > PIECES:
            raise CaemError(f"An edit has {len(pieces)} pieces, and the most is {PIECES}. Join some of them.")
        xp = moment.__array_namespace__()
        zeros = xp.zeros(len(moment))
        padded = [*pieces, *[Piece(0, 0, 0)] * (PIECES - len(pieces))]
        table = xp.stack([zeros + field for piece in padded for field in piece], axis=1).reshape(-1, PIECES, 4)
        return cls(table[..., :3], table[..., 3] > 0, moment, zeros + stretch)


def unedited(moment: Moments) -> Edits:
    return Edits.of(WHOLE_VIDEO, moment)


def where(condition: Bool[Any, " batch"], first: Edits, second: Edits) -> Edits:
    """For each example, the first edit where the condition holds and else the second."""
    xp = condition.__array_namespace__()
    pairs = zip(first, second, strict=True)
    return Edits(*(xp.where(condition.reshape(-1, *[1] * (a.ndim - 1)), a, b) for a, b in pairs))


def shifted(moment: Moments, by: Float[Any, " batch"]) -> Edits:
    """Moves each event, and the footage that it passes takes its place. Nothing is lost or repeated."""
    xp = moment.__array_namespace__()
    start, end = moment.T
    a, b, c = xp.where(by[None] >= 0, xp.stack([start, end, end + by]), xp.stack([start + by, start, end]))
    pieces = [Piece(low, high, high - low) for low, high in ((0, a), (b, c), (a, b), (c, 1))]
    return Edits.of(pieces, moment + by[:, None])


def prepended(moment: Moments, other_event: Moments, length: Float[Any, " batch"]) -> Edits:
    """Puts another video's event, stretched to `length`, in front."""
    total = 1 + length
    pieces = [Piece(other_event[:, 0], other_event[:, 1], length / total, borrowed=True), Piece(0, 1, 1 / total)]
    return Edits.of(pieces, (moment + length[:, None]) / total[:, None], total)


def delayed(moment: Moments, draw: Float[Any, " batch"], other_event: Moments) -> Edits:
    """The paper's rule. A short event is delayed by ρ₁, and a long one gets another video's event of ρ₂ in front."""
    length = moment[:, 1] - moment[:, 0]
    rho_1 = draw * (1 - moment[:, 1])
    rho_2 = draw * 3 * length
    return where(length >= LONG_EVENT, prepended(moment, other_event, rho_2), shifted(moment, rho_1))


def pool_clips(features: Features, rows: Counts, tokens: int = 33, center: Any = False) -> Float[Array, "batch _ _"]:
    """Pools feature rows into the clips that the model reads: the mean of the unit-length rows around each instant.

    Args:
        features: [batch, longest, width], padded.
        rows: [batch], each video's own number of rows. Outside 1 to `longest`, it gives clips of NaN.
        tokens: The number of clips, which stand for even instants from the video's start to its end.
        center: Whether each video's mean row is subtracted first, as with `data.center`.

    Example:
        clips = caem_jax.pool_clips(features, rows)  # [batch, 33, width]
    """
    require_shapes(features=(features, "batch longest width"), rows=(rows, "batch"))
    return _pool(_unit_rows(features, rows, center), rows, unedited(jnp.zeros((len(rows), 2))).pieces[:, :1], tokens)


def tca(
    key: Any,
    features: Features,
    rows: Counts,
    moments: Real[Any, "batch 2"],
    probability: Any = 0.5,
    tokens: int = 33,
    center: Any = False,
    *,
    video_ids: Counts | None = None,
) -> tuple[Float[Array, "batch _ _"], Moments]:
    """Makes counterfactual videos, and returns their clips and their moved moments.

    Args:
        key: A key of `jax.random`, from which every edit is drawn.
        features: As for `pool_clips`.
        rows: As for `pool_clips`.
        moments: [batch, 2], as fractions of the video. An empty one, or one that ends past 1.5, becomes NaN.
        probability: φ, the chance that an example is edited.
        tokens: As for `pool_clips`.
        center: As for `pool_clips`.
        video_ids: [batch], equal for examples of one video. A long event borrows the event of an example of another
            video, and stays as it is if the batch has none.

    Example:
        clips, moved = caem_jax.tca(jax.random.key(0), features, rows, moments)
    """
    require_shapes(features=(features, "batch longest width"), rows=(rows, "batch"), moments=(moments, "batch 2"))
    require_shapes(rows=(rows, "batch"), video_ids=(video_ids, "batch"))
    moments = inside_video(moments)
    ids = jnp.arange(len(rows)) if video_ids is None else video_ids
    chance, amount, order = jax.random.uniform(key, (3, len(rows)))
    is_other = ids[:, None] != ids[None]
    # Each example borrows from the next other video in a random cycle through the batch.
    other = jnp.where(is_other, (order[None] - order[:, None]) % 1, 2).argmin(axis=1)
    edits = delayed(moments, amount, moments[other])
    is_possible = is_other.any(axis=1) | ~edits.borrowed.any(axis=1)
    edits = where((chance < probability) & is_possible, edits, unedited(moments))
    unit = _unit_rows(features, rows, center)
    # Only an edit's first piece can be borrowed.
    source = jnp.where(edits.borrowed[:, 0], other, jnp.arange(len(rows)))
    first = _pool(unit[source], jnp.asarray(rows)[source], edits.pieces[:, :1], tokens)
    return first + _pool(unit, rows, edits.pieces[:, 1:], tokens, edits.pieces[:, :1, 2]), edits.moment


def inside_video(moments: Real[Any, "batch 2"]) -> Moments:
    """Published ends often pass the video's a little, and are clipped. Nothing can raise under jit, so worse is NaN."""
    clipped = jnp.asarray(moments, jnp.float32).clip(0, 1)
    return jnp.where((clipped[:, :1] < clipped[:, 1:]) & (moments[:, 1:] < LATEST_END), clipped, jnp.nan)


def _unit_rows(features: Features, rows: Counts, center: Any) -> Float[Array, "batch longest width"]:
    is_row = length_mask(rows, features.shape[1])[..., None]
    features = jnp.where(is_row, features, 0).astype(jnp.float32)
    from_first = features - features[:, :1]  # A still video must centre to zeros, and not to rounding errors.
    unit = unit_length(jnp.where(center, from_first - from_first.mean(axis=1, where=is_row, keepdims=True), features))
    return jnp.where(((rows >= 1) & (rows <= features.shape[1]))[:, None, None], unit, jnp.nan)


def _pool(
    unit: Features, rows: Counts, pieces: Float[Array, "batch pieces 3"], tokens: int, begin: Any = 0.0
) -> Float[Array, "batch _ _"]:
    """What these pieces, shown from `begin` on, give to each clip. A row counts by how long it shows in the clip."""
    place = begin + jnp.cumsum(pieces[..., 2], axis=1) - pieces[..., 2]
    start, end, share = jnp.moveaxis(pieces[..., None], 2, 0)
    past_start = jnp.arange(unit.shape[1] + 1)[None, None] - start * rows[:, None, None]
    piece_rows = jnp.maximum(end - start, NEGLIGIBLE) * rows[:, None, None]
    shown_at = place[..., None] + share * jnp.clip(past_start / piece_rows, 0, 1)
    edges = jnp.clip((jnp.arange(tokens + 1) - 0.5) / (tokens - 1), 0, 1)[None, None, :, None]
    overlap = jnp.diff(jnp.clip(shown_at[:, :, None], edges[:, :, :-1], edges[:, :, 1:]), axis=-1)
    return jnp.matmul(jnp.sum(overlap / jnp.diff(edges, axis=2), axis=1), unit, precision="highest")
