"""Gives each of the seeds that train together the dropout that it would have had alone."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import UInt32

from caem_jax.batch import Batch
from caem_jax.paper.layers import Dropout, flat_index
from caem_jax.paper.transformer import mask_slots


def _extents(shape: tuple[int, ...], parts: tuple[int, ...]) -> tuple[int, ...]:
    """A shape, with the lengths of the parts that its last axis joins in place of their sum."""
    return (*shape[:-1], *(parts or shape[-1:]))


@functools.partial(jax.jit, static_argnums=(0, 1))  # traced once a shape
def _index_alone(
    shape: tuple[int, ...], parts: tuple[int, ...], unpadded: UInt32[jax.Array, " extents"]
) -> UInt32[jax.Array, "..."]:
    """Each element's place in an array of the extents `unpadded`. That of an element beyond them does not matter."""
    padded = _extents(shape, parts)
    last = len(shape) - 1
    index = flat_index(shape, (*unpadded[:last], jnp.sum(unpadded[last:])))
    place = jax.lax.broadcasted_iota(jnp.uint32, shape, last)
    for part in range(last, len(padded) - 1):
        index -= jnp.where(place >= sum(padded[last : part + 1]), padded[part] - unpadded[part], 0)
    return index


def _shortened(batch: Batch, size: int) -> Batch:
    text = batch.text
    labels = batch.labels
    slots = min(mask_slots(size), size)
    text = text._replace(
        vectors=text.vectors[:, :size], characters=text.characters[:, :size], masked=text.masked[:, :slots]
    )
    return Batch(batch.video, text, labels._replace(word_class=labels.word_class[:, :slots]))


def _around_dropout(call: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: nn.module.InterceptorContext) -> Any:
        is_dropout = isinstance(context.module, Dropout) and context.method_name == "__call__"
        return call(method, *args, **kwargs) if is_dropout else method(*args, **kwargs)

    return nn.intercept_methods(intercept)


def _dropout_extents(run_model: Callable[[Batch], Any], batch: Batch, size: int) -> list[tuple[int, ...]]:
    found = []

    def record(method: Callable[..., Any], x: jax.Array, parts: tuple[int, ...] = ()) -> jax.Array:
        found.append(_extents(x.shape, parts))
        return x

    with _around_dropout(record):
        jax.eval_shape(lambda: run_model(_shortened(batch, size)))
    return found


@contextlib.contextmanager
def dropout_as_if_alone(run_model: Callable[[Batch], Any], batch: Batch, buckets: Sequence[int]) -> Iterator[None]:
    """Gives a seed the dropout of its solo run, when its batch is padded further to fit beside other seeds' batches.

    Dropout hashes each element's index, which depends on its array's shape. So the model is traced at each shorter of
    the `buckets` to learn those shapes, and every dropout is told the one that it would have had. Trace
    `run_model(batch)` once inside.
    """
    sizes = [size for size in buckets if size <= batch.text.vectors.shape[1]]
    if len(sizes) == 1:
        yield
        return
    own = jnp.sum(np.array(sizes) < batch.text.length.max())
    by_call = zip(*(_dropout_extents(run_model, batch, size) for size in sizes), strict=True)

    def instruct(method: Callable[..., Any], x: jax.Array, parts: tuple[int, ...] = ()) -> jax.Array:
        unpadded = jnp.array(next(by_call), jnp.uint32)[own]
        return method(x, parts, _index_alone(x.shape, parts, unpadded) if x.shape else None)

    with _around_dropout(instruct):
        yield
