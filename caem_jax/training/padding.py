"""Gives a seed the dropout of its solo run, when its batch is padded further to fit beside other seeds' batches.

Dropout hashes each element's index, which depends on its array's shape. So the model is traced at each shorter length
to learn those shapes, and every dropout is then told the one that it would have had.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from caem_jax.batch import Batch
from caem_jax.inputs.masking import mask_slots
from caem_jax.models.dropout import Dropout, extents


def _shortened(batch: Batch, size: int) -> Batch:
    text, labels, slots = batch.text, batch.labels, min(mask_slots(size), size)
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
        found.append(extents(x.shape, parts))
        return x

    with _around_dropout(record):
        jax.eval_shape(lambda: run_model(_shortened(batch, size)))
    return found


@contextlib.contextmanager
def dropout_as_if_alone(run_model: Callable[[Batch], Any], batch: Batch, buckets: Sequence[int]) -> Iterator[None]:
    """Trace `run_model(batch)` once inside. Alone, a batch is padded to the first of `buckets` that holds it."""
    sizes = [size for size in buckets if size <= batch.text.vectors.shape[1]]
    if len(sizes) == 1:
        yield
        return
    own = jnp.sum(np.array(sizes) < batch.text.length.max())
    by_call = zip(*(_dropout_extents(run_model, batch, size) for size in sizes), strict=True)

    def instruct(method: Callable[..., Any], x: jax.Array, parts: tuple[int, ...] = ()) -> jax.Array:
        return method(x, parts, jnp.array(next(by_call), jnp.uint32)[own])

    with _around_dropout(instruct):
        yield
