"""Loss terms. Moments and spans are in steps between video tokens, unless a function says otherwise."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Bool, Float, Int

from caem_jax.spans import span_iou

NEGATIVE_IOU = 0.1
CHOICE_SHARPNESS = 6


def unit_length(x: Float[Array, "*n e"]) -> Float[Array, "*n e"]:
    return x * inverse_norm(x)[..., None]


def inverse_norm(x: Float[Array, "*n e"]) -> Float[Array, "*n"]:
    """1 / length, with a finite value and gradient at zero."""
    return jax.lax.rsqrt(jnp.maximum(jnp.sum(x * x, axis=-1), 1e-12))


def cosine(events: Float[Array, "c b e"], query: Float[Array, "b e"]) -> Float[Array, "b c"]:
    events, query = events.astype(jnp.float32), query.astype(jnp.float32)
    return (jnp.sum(events * unit_length(query)[None], axis=-1) * inverse_norm(events)).T


def masked_mean(values: Float[Array, "*b n"], mask: Bool[Array, "*#b n"]) -> Float[Array, "*b"]:
    return jnp.sum(jnp.where(mask, values, 0), axis=-1) / jnp.maximum(jnp.sum(mask, axis=-1), 1)


def focal(logits: Float[Array, "*n"], targets: Float[Array, "*n"]) -> Float[Array, "*n"]:
    return optax.sigmoid_binary_cross_entropy(logits, targets) * (jax.nn.sigmoid(logits) - targets) ** 2


def boundary_targets(moments: Float[Array, "b 2"], tokens: int) -> Float[Array, "b 3 t"]:
    """Bumps over the tokens at a moment's start, end and centre, with flat tops and cut tails."""
    start, end = moments[:, 0], moments[:, 1]
    positions = jnp.arange(tokens)[None]

    def bump(at: Array, spread: float, top: float, tail: float, enough: float) -> Array:
        distance = jnp.abs(positions - at[:, None])
        sigma = jnp.maximum(spread * (end - start), 1e-6)[:, None]
        height = jnp.exp(-0.5 * (distance / sigma) ** 2)
        height = jnp.where(height >= top, 1.0, jnp.where(height < tail, 0.0, height))
        # A moment shorter than a token would otherwise have no target.
        missed = height.max(axis=1, keepdims=True) <= enough
        return jnp.where(missed & (positions == distance.argmin(axis=1, keepdims=True)), 1.0, height)

    ends = [bump(at, 0.25, 0.6, 0.1353, 0.4) for at in (start, end)]
    return jnp.stack([*ends, bump((start + end) / 2, 0.21233, 0.78, 0.0625, 0.0)], axis=1)


def boundary_loss(logits: Float[Array, "b 3 t"], targets: Float[Array, "b 3 t"]) -> Float[Array, " b"]:
    return focal(logits, targets).sum(axis=-1).mean(axis=-1)


def offset_loss(
    moved: Float[Array, "b c 2"], moments: Float[Array, "b 2"], near: Bool[Array, "b c"]
) -> Float[Array, " b"]:
    """Mean absolute error of both ends, over the cells `near` the truth."""
    return masked_mean(jnp.abs(moved - moments[:, None]).mean(axis=-1), near)


def score_loss(
    logits: Float[Array, "b c"], moved: Float[Array, "b c 2"], moments: Float[Array, "b 2"]
) -> Float[Array, " b"]:
    """Focal loss against each moved span's IoU, where below 0.5 counts as 0."""
    iou = span_iou(jax.lax.stop_gradient(moved), moments[:, None])
    return masked_mean(focal(logits, jnp.where(iou < 0.5, 0, iou)), moved[..., 1] > moved[..., 0])


def choice_loss(logits: Float[Array, "b c"], iou: Float[Array, "b c"]) -> Float[Array, " b"]:
    """Cross-entropy of one softmax over the candidates, against shares that rise steeply with IoU."""
    return optax.softmax_cross_entropy(logits, jax.nn.softmax(CHOICE_SHARPNESS * jnp.log(iou + 1e-9)))


def overlap_loss(logits: Float[Array, "b c"], targets: Float[Array, "b c"]) -> Float[Array, " b"]:
    """Plain cross-entropy over the candidates: equation 5 as printed, and 2D-TAN's loss."""
    return optax.sigmoid_binary_cross_entropy(logits, targets).mean(axis=-1)


def printed_offset_loss(moved: Float[Array, "b c 2"], moments: Float[Array, "b 2"]) -> Float[Array, " b"]:
    """Equation 7 as printed, on fractions of the video: every candidate is pulled to the truth."""
    return jnp.abs(moved - moments[:, None]).sum(axis=-1).mean(axis=-1)


def word_loss(logits: Float[Array, "b k w"], classes: Int[Array, "b k"]) -> Float[Array, ""]:
    """Cross-entropy summed over masked words (class >= 0), per query that has one."""
    masked = classes >= 0
    errors = optax.softmax_cross_entropy(logits, jax.nn.one_hot(classes, logits.shape[-1]))
    return jnp.sum(jnp.where(masked, errors, 0)) / jnp.maximum(masked.any(axis=1).sum(), 1)


def info_nce(
    positive: Float[Array, " b"],
    negatives: Float[Array, "b n"],
    counts: Bool[Array, "b n"],
    temperature: float,
) -> Float[Array, " b"]:
    """InfoNCE on cosines, with the negatives where `counts` holds."""
    logits = jnp.concatenate([positive[:, None], jnp.where(counts, negatives, -1e4)], axis=1) / temperature
    return jax.nn.logsumexp(logits, axis=1) - logits[:, 0]


def best_cell(iou: Float[Array, "b c"]) -> Bool[Array, "b c"]:
    """Marks each row's target cell. A mask, since a gather's gradient is a slow scatter."""
    return jnp.arange(iou.shape[1])[None] == iou.argmax(axis=1, keepdims=True)


def contrast_loss(
    query: Float[Array, "b e"],
    event: Float[Array, "b e"],
    own: Float[Array, "b c"],
    iou: Float[Array, "b c"],
    video_id: Int[Array, " b"],
    temperature: float,
) -> Float[Array, " b"]:
    """L_cl: the query against its target `event`, its video's far cells and other videos' targets.

    `own` holds the query's cosine with each cell of its video.
    """
    across = unit_length(query) @ unit_length(event).T
    target = best_cell(iou)
    counts = jnp.concatenate([(iou < NEGATIVE_IOU) & ~target, video_id[:, None] != video_id[None]], axis=1)
    positive = jnp.sum(jnp.where(target, own, 0), axis=1)
    return info_nce(positive, jnp.concatenate([own, across], axis=1), counts, temperature)


def consistency_loss(
    factual: Float[Array, "b e"],
    counterfactual: Float[Array, "b e"],
    event_id: Int[Array, " b"],
    temperature: float,
) -> Float[Array, " b"]:
    """L_CCL: a counterfactual event against its factual self and the batch's other events."""
    factual, counterfactual = unit_length(factual), unit_length(counterfactual)
    positive = jnp.sum(factual * counterfactual, axis=-1)
    return info_nce(positive, counterfactual @ factual.T, event_id[:, None] != event_id[None], temperature)
