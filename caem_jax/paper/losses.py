"""Equations 3 to 7 and 9, and the objective. Spans are in steps between tokens, unless a function says otherwise.

There are two objectives. The printed one sums the equations. Our default is that of the authors' code, which has
other forms of equations 5 to 7, a boundary loss, and weights.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Bool, Float, Int

from caem_jax.errors import CaemError, require_shapes
from caem_jax.paper.caf import CAEM
from caem_jax.paper.event_map import best_cell
from caem_jax.paper.heads import MapOutputs, moved_spans
from caem_jax.paper.layers import unit_length
from caem_jax.paper.tca import Counts, Features, inside_video, pool_clips, tca
from caem_jax.paper.transformer import masked_places
from caem_jax.spans import span_iou

WEIGHTS = {"score": 10.0, "offset": 1.0, "boundary": 0.4, "contrast": 0.1, "word": 0.1, "consistency": 0.01}
PRINTED_WEIGHTS = dict.fromkeys(WEIGHTS, 1.0) | {"boundary": 0.0}
TEMPERATURE = 0.1
MASK_PROBABILITY = 0.15
NEGATIVE_IOU = 0.1

PerExample = Float[Array, " batch"]
PerCell = Float[Array, "batch cells"]
Spans = Float[Array, "batch #cells 2"]
Embeddings = Float[Array, "batch embedding"]


def masked_mean(values: Float[Array, "*batch items"], mask: Bool[Array, "*#batch items"]) -> Float[Array, "*batch"]:
    return jnp.sum(jnp.where(mask, values, 0), axis=-1) / jnp.maximum(jnp.sum(mask, axis=-1), 1)


def info_nce(positive: PerExample, negatives: Array, counts: Bool[Array, "batch _"], temperature: float) -> PerExample:
    """-log(exp(positive / τ) / Σ exp(cosine / τ)), where the sum has the positive and the negatives that count."""
    logits = jnp.concatenate([positive[:, None], jnp.where(counts, negatives, -1e4)], axis=1) / temperature
    return jax.nn.logsumexp(logits, axis=1) - logits[:, 0]


@jax.named_scope("L_cl")
def contrast_loss(
    outputs: MapOutputs, is_target: Bool[Array, "batch cells"], iou: PerCell, video_ids: Counts, temperature: float
) -> PerExample:
    """L_cl, equation 3: the query against its target event, its video's far cells and other videos' targets."""
    across = unit_length(outputs.query) @ unit_length(outputs.event).T
    counts = jnp.concatenate([(iou < NEGATIVE_IOU) & ~is_target, video_ids[:, None] != video_ids[None]], axis=1)
    positive = jnp.sum(jnp.where(is_target, outputs.similarity, 0), axis=1)
    return info_nce(positive, jnp.concatenate([outputs.similarity, across], axis=1), counts, temperature)


@jax.named_scope("L_mlm")
def word_loss(logits: Float[Array, "batch masked classes"], classes: Int[Array, "batch masked"]) -> Float[Array, ""]:
    """L_mlm, equation 4: -log p(word | the others), summed over masked words (class >= 0), per query that has one."""
    masked = classes >= 0
    errors = optax.softmax_cross_entropy(logits, jax.nn.one_hot(classes, logits.shape[-1]))
    return jnp.sum(jnp.where(masked, errors, 0)) / jnp.maximum(masked.any(axis=1).sum(), 1)


def word_classes(
    word_ids: Int[Any, "batch _"], masked: Int[Any, "batch masked"], count: int
) -> Int[Any, "batch masked"]:
    """The masked words' classes, in NumPy or JAX. -1 pads, and the ids past the head's `count` share class 0."""
    xp = masked.__array_namespace__()
    ids = xp.take_along_axis(word_ids, masked, axis=1)
    return xp.where(masked < 0, -1, xp.where(ids < count, ids, 0)).astype(xp.int32)


@jax.named_scope("L_ms")
def printed_score_loss(logits: PerCell, targets: PerCell) -> PerExample:
    """L_ms as equation 5 prints it: the mean of -ŝ log s - (1 - ŝ) log(1 - s)."""
    return optax.sigmoid_binary_cross_entropy(logits, targets).mean(axis=-1)


@jax.named_scope("L_rlm")
def printed_offset_loss(moved: Spans, moments: Spans) -> PerExample:
    """L_rlm as equation 7 prints it: |start - true start| + |end - true end| for every candidate, in fractions."""
    return jnp.abs(moved - moments).sum(axis=-1).mean(axis=-1)


def focal(logits: Float[Array, "*shape"], targets: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return optax.sigmoid_binary_cross_entropy(logits, targets) * (jax.nn.sigmoid(logits) - targets) ** 2


@jax.named_scope("L_ms")
def score_loss(logits: PerCell, moved: Spans, moved_iou: PerCell) -> PerExample:
    """L_ms by default, in focal form: each moved span's target is its IoU, where below 0.5 counts as 0."""
    targets = jax.lax.stop_gradient(jnp.where(moved_iou < 0.5, 0, moved_iou))
    return masked_mean(focal(logits, targets), moved[..., 1] > moved[..., 0])


@jax.named_scope("L_rlm")
def offset_loss(moved: Spans, moments: Spans, is_near: Bool[Array, "batch cells"]) -> PerExample:
    """L_rlm by default: the mean of |moved end - true end|, only over the cells near the moment."""
    return masked_mean(jnp.abs(moved - moments).mean(axis=-1), is_near)


@jax.named_scope("boundary_loss")
def boundary_loss(logits: Float[Array, "batch 3 tokens"], targets: Float[Array, "batch 3 tokens"]) -> PerExample:
    """The authors' code's term, which the paper does not print: focal loss against `boundary_targets`."""
    return focal(logits, targets).sum(axis=-1).mean(axis=-1)


def boundary_targets(moments: Float[Array, "batch 2"], tokens: int) -> Float[Array, "batch 3 tokens"]:
    """Bumps over the tokens at a moment's start, end and centre, with flat tops and cut tails."""
    start, end = moments.T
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


@jax.named_scope("L_CCL")
def consistency_loss(
    factual: Embeddings, counterfactual: Embeddings, event_ids: Counts, temperature: float
) -> PerExample:
    """L_CCL, equation 9: a counterfactual event against its factual self and the batch's other events."""
    factual = unit_length(factual)
    counterfactual = unit_length(counterfactual)
    positive = jnp.sum(factual * counterfactual, axis=-1)
    return info_nce(positive, counterfactual @ factual.T, event_ids[:, None] != event_ids[None], temperature)


class Targets(NamedTuple):
    iou: PerCell  # ŝ of equation 6
    moved_iou: PerCell  # the same after the offsets
    moments: Spans  # where each cell should move
    is_target: Bool[Array, "batch cells"]
    is_near: Bool[Array, "batch cells"]
    boundaries: Float[Array, "batch 3 tokens"]


def targets_of(moment: Float[Array, "batch 2"], moved: Spans, cells: Int[Any, "cells 2"], tokens: int) -> Targets:
    """`moment` is in fractions."""
    in_steps = moment[:, None] * (tokens - 1)
    iou = span_iou(jnp.asarray(cells / (tokens - 1), jnp.float32)[None], moment[:, None])
    boundaries = boundary_targets(in_steps[:, 0], tokens)
    is_near = (boundaries[:, 0, cells[:, 0]] >= 0.4) & (boundaries[:, 1, cells[:, 1]] >= 0.4)
    # Both ends of a very short moment can share one token, which is no candidate.
    is_near = jnp.where(is_near.any(axis=1, keepdims=True), is_near, best_cell(iou))
    return Targets(iou, span_iou(moved, in_steps), in_steps, best_cell(iou), is_near, boundaries)


def matcher_terms(
    outputs: MapOutputs,
    moved: Spans,
    targets: Targets,
    classes: Any,
    video_ids: Counts,
    temperature: float,
    printed: bool,
) -> dict[str, Array]:
    """One branch's L_TSP, which is the score and offset terms, and its L_SCL, which is contrast and words."""
    if printed:
        steps = targets.boundaries.shape[2] - 1
        score = printed_score_loss(outputs.logits, targets.iou)
        offset = printed_offset_loss(moved / steps, targets.moments / steps)
    else:
        score = score_loss(outputs.logits, moved, targets.moved_iou)
        offset = offset_loss(moved, targets.moments, targets.is_near)
    return {
        "score": score,
        "offset": offset,
        "boundary": boundary_loss(outputs.boundaries, targets.boundaries),
        "contrast": contrast_loss(outputs, targets.is_target, targets.iou, video_ids, temperature),
        "word": word_loss(outputs.word_logits, classes),
    }


def weighted_sum(terms: Mapping[str, Array], weights: Mapping[str, float]) -> tuple[Array, dict[str, Array]]:
    """The loss, and its terms summed over the branches. One of weight 0 is left out, so jit never computes it."""
    used = {name: sum(term.ravel(), jnp.zeros(())) for name, term in terms.items() if weights[name]}
    return sum((weights[name] * term for name, term in used.items()), jnp.zeros(())), used


def caem_loss(
    model: Any,
    variables: Any,
    key: Any,
    features: Features,
    rows: Counts,
    words: Any,
    word_counts: Any,
    moments: Any,
    *,
    center: Any = False,
    word_ids: Any = None,
    video_ids: Any = None,
    event_ids: Any = None,
    probability: Any = 0.5,
    printed: bool = False,
    weights: Mapping[str, float] | None = None,
    temperature: float = TEMPERATURE,
) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
    """The training loss of a batch, and its unweighted terms by name, each summed over the branches.

    Args:
        model: A `CAEM`. Under `jit` it is static, as are `printed` and `weights`.
        variables: Its variables.
        key: A key of `jax.random`, from which TCA, the masked words and dropout are drawn.
        features: [batch, longest, width], padded.
        rows: [batch], each video's own number of rows.
        words: [batch, longest, word width], padded.
        word_counts: [batch], each query's own number of words.
        moments: [batch, 2], as fractions of the video. An empty one, or one that ends past 1.5, makes the loss NaN.
        center: As for `pool_clips`.
        word_ids: [batch, longest], each word's number in your vocabulary. Without them there is no L_mlm.
        video_ids: [batch], equal for examples of one video, which are then no negatives in L_cl.
        event_ids: [batch], equal for examples of one event, which are then no negatives in L_CCL.
        probability: φ, the chance that TCA edits an example.
        printed: Whether to take the objective as the paper prints it, and not as its authors' code has it.
        weights: Other weights for any of score, offset, boundary, contrast, word and consistency.
        temperature: τ, of both contrastive losses.

    Example:
        loss, terms = caem_jax.caem_loss(model, variables, key, features, rows, words, word_counts, moments)
    """
    if not isinstance(model, CAEM):
        raise CaemError("model must be a CAEM. Train another backbone or recipe with caem_jax.train.")
    if unknown := set(weights or ()) - set(WEIGHTS):
        raise CaemError(f"weights has no term {min(unknown)!r}. The terms are {', '.join(WEIGHTS)}.")
    text = {"words": (words, "batch words embedding"), "word_ids": (word_ids, "batch words")}
    counts = {"word_counts": word_counts, "video_ids": video_ids, "event_ids": event_ids}
    require_shapes(features=(features, "batch longest width"), **text, **{n: (a, "batch") for n, a in counts.items()})
    for_tca, for_words, for_dropout = jax.random.split(key, 3)
    edited, moved = tca(for_tca, features, rows, moments, probability, model.tokens, center, video_ids=video_ids)
    clips = jnp.stack([pool_clips(features, rows, model.tokens, center), edited][-model.branches :])
    moments = jnp.stack([inside_video(moments), moved][-model.branches :])
    weights = {**(PRINTED_WEIGHTS if printed else WEIGHTS), **(weights or {})}
    weights |= {} if model.offsets else {"offset": 0.0}
    if word_ids is None or not weights["word"]:
        weights["word"] = 0.0
        masked = classes = jnp.full((len(rows), 1), -1)
    else:
        masked = masked_places(jax.random.uniform(for_words, word_ids.shape), word_counts, MASK_PROBABILITY)
        classes = word_classes(word_ids, masked, model.word_classes)
    video_ids, event_ids = (jnp.arange(len(rows)) if ids is None else ids for ids in (video_ids, event_ids))
    inputs = (clips, words, word_counts, masked, moments)
    outputs: Any = model.apply(variables, *inputs, rngs={"dropout": for_dropout}, method="outputs")

    def of_branch(outputs: MapOutputs, moved: Array, moment: Array) -> dict[str, Array]:
        targets = targets_of(moment, moved, model.cells, model.tokens)
        return jax.tree.map(jnp.mean, matcher_terms(outputs, moved, targets, classes, video_ids, temperature, printed))

    terms = jax.vmap(of_branch)(outputs, moved_spans(outputs, model.cells, model.offsets), moments)
    if model.branches == 2:
        terms["consistency"] = consistency_loss(outputs.event[0], outputs.event[1], event_ids, temperature).mean()
    return weighted_sum(terms, weights)
