"""Training data in device memory, from which the jitted step builds its own batch."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from caem_jax import devices
from caem_jax.batch import Batch, Sampling
from caem_jax.data.sums import Sums
from caem_jax.data.vocabulary import TextTable
from caem_jax.inputs.plan import Examples
from caem_jax.inputs.segments import Cuts, segments_of

UPLOAD_BYTES = 64 << 20


class Order(NamedTuple):
    """What a step is sent. The arrays of `cuts` have an axis of views after that of examples."""

    examples: Examples
    cuts: Cuts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """An order as one array of 32-bit words, since a transfer costs more to start than to finish."""

    words: Any  # int32 [*seeds, b, n]. As in any pytree, a sharding may stand in its place.
    layout: tuple[tuple[tuple[int, ...], str], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, order: Order) -> "Packed":
        arrays = (*order.examples, *order.cuts)
        words = np.concatenate([array.reshape(len(array), -1).view(np.int32) for array in arrays], axis=1)
        return cls(words, tuple((array.shape[1:], array.dtype.char) for array in arrays))

    def order(self) -> Order:
        ends = np.cumsum([math.prod(shape) for shape, _ in self.layout])
        arrays = [
            jax.lax.bitcast_convert_type(words, np.dtype(dtype)).reshape(-1, *shape)
            for words, (shape, dtype) in zip(jnp.split(self.words, ends[:-1], axis=1), self.layout, strict=True)
        ]
        return Order(Examples(*arrays[: len(Examples._fields)]), Cuts(*arrays[len(Examples._fields) :]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeviceStore:
    """The running sums of all training videos end to end, and the text table. Every device holds it whole."""

    sums: Any  # float32 [rows, d]
    first_row: Any  # int32 [videos]
    text: TextTable
    sampling: Sampling = dataclasses.field(metadata={"static": True})

    def pool(self, cuts: Cuts) -> Float[Array, "b t d"]:
        segments = segments_of(cuts, self.sampling)
        rows = jnp.stack([segments.first_row, segments.first_row + 1, segments.last_row, segments.last_row + 1])
        rows += self.first_row[segments.video][None]

        def add(tokens: Array, part: tuple[Array, Array, Array]) -> tuple[Array, None]:
            a, b, c, d = (
                self.sums.at[row].get(mode="promise_in_bounds", wrap_negative_indices=False) for row in part[0]
            )
            # Running sums are large and close. Their differences are exact, where weighted sums of them would cancel.
            first, between, last = part[1][..., None]
            pooled = first * (b - a) + between * (c - b) + last * (d - c)
            shares = (segments.token_bins[..., None] == part[2][:, None, None]).mean(axis=2)
            return tokens + jnp.einsum("bts,bsd->btd", shares, pooled, precision="highest"), None

        # The authors' sampling has eight bins a token. Read at once, their rows would be the step's largest arrays.
        parts = jax.tree.map(
            lambda x: _in_equal_parts(x, segments.token_bins.shape[2]), (rows, segments.weights, segments.bin)
        )
        blank = jnp.zeros((len(cuts.units), self.sampling.tokens, self.sums.shape[1]))
        return jax.lax.scan(add, blank, parts)[0]

    def build(self, packed: Packed) -> Batch:
        examples, cuts = packed.order()
        tokens = jax.vmap(self.pool, in_axes=1)(cuts)
        text = self.text.text(examples.words, examples.word_count, examples.masked)
        return Batch(self.sampling.video(tokens, cuts.length.T, examples.seconds.T), text, examples.labels())


def _in_equal_parts(x: Array, count: int) -> Array:
    """Splits the last axis, padded with zeros, along a new first one."""
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % count)])
    return jnp.stack(jnp.split(padded, count, axis=-1))


def _in_parts(videos: Iterable[Sums], rows: int) -> Iterator[Float[np.ndarray, "rows d"]]:
    """The videos end to end, cut into parts of `rows` rows and a shorter last one."""
    waiting: list[Sums] = []
    count = 0
    for sums in videos:
        waiting.append(sums)
        if (count := count + len(sums)) >= rows:
            joined, count = np.concatenate(waiting), count % rows
            yield from joined[: len(joined) - count].reshape(-1, rows, joined.shape[1])
            waiting = [joined[len(joined) - count :]]
    if count:
        yield np.concatenate(waiting)


@functools.partial(jax.jit, donate_argnums=0)
def _write(sums: Float[Array, "rows d"], part: Float[Array, "n d"], row: Int[Array, ""]) -> Float[Array, "rows d"]:
    return jax.lax.dynamic_update_slice_in_dim(sums, part, row, axis=0)


def upload_sums(videos: Iterable[Sums], like: jax.ShapeDtypeStruct) -> Float[Array, "rows d"]:
    """Copies the videos over in parts, so that the host never holds them all."""
    sums = jax.jit(lambda: jnp.zeros(like.shape, like.dtype), out_shardings=like.sharding)()
    rows = max(UPLOAD_BYTES // (4 * like.shape[1]), 1)
    for number, part in enumerate(_in_parts(videos, rows)):
        sums = _write(sums, *devices.put((part, np.int32(number * rows)), (like.sharding,) * 2)).block_until_ready()
    return sums
