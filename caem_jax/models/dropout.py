"""Dropout whose bits come from an integer hash, which XLA fuses into the op that uses them."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray, UInt32


def extents(shape: tuple[int, ...], parts: tuple[int, ...] = ()) -> tuple[int, ...]:
    """A shape, with the lengths of the parts that its last axis joins in place of their sum."""
    return (*shape[:-1], *(parts or shape[-1:]))


def _flat_index(shape: tuple[int, ...], parts: tuple[int, ...], unpadded: Any) -> UInt32[Array, "..."]:
    """Each element's place in an array of the extents `unpadded`. That of an element beyond them does not matter."""
    padded, last = extents(shape, parts), len(shape) - 1
    index = place = jax.lax.broadcasted_iota(jnp.uint32, shape, last)
    if unpadded is None:
        unpadded = np.array(padded, np.uint32)
    else:
        for part in range(last, len(padded) - 1):
            index -= jnp.where(place >= sum(padded[last : part + 1]), padded[part] - unpadded[part], 0)
    stride = jnp.sum(unpadded[last:])
    for axis in reversed(range(last)):
        index += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
        stride *= unpadded[axis]
    return index


@functools.partial(jax.jit, static_argnums=(1, 2, 3))  # traced once a shape
def keep_mask(
    key: PRNGKeyArray,
    shape: tuple[int, ...],
    rate: float,
    parts: tuple[int, ...] = (),
    unpadded: UInt32[Array, " n"] | None = None,
) -> Bool[Array, "..."]:
    """True with chance 1 - rate. It hashes each element's global index, so sharding cannot change it.

    Given `unpadded`, the `extents` of a smaller array, the elements that both have get that array's bits.
    """
    index = _flat_index(shape, parts, unpadded) if shape else jnp.zeros((), jnp.uint32)
    seed = jax.random.key_data(key)
    # The key's words enter in different rounds, so two keys never give shifted copies of one mask.
    bits = (index ^ seed[0]) * jnp.uint32(0x9E3779B1)
    bits = ((bits ^ (bits >> 16)) + seed[-1]) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits >= jnp.uint32(min(round(rate * 2**32), 2**32 - 1))


class Dropout(nn.Module):
    """Dropout that is active in training only. Call it on an array of any shape.

    Its bits do not depend on the devices or on the seeds that train beside it, so use it in place of Flax's.

    Attributes:
        rate: The chance that a value is dropped.
    """

    rate: float

    @nn.compact
    def __call__(
        self, x: Float[Any, "*n"], parts: tuple[int, ...] = (), unpadded: UInt32[Array, " e"] | None = None
    ) -> Float[Any, "*n"]:
        """Give `parts` if the last axis joins several sequences, each with its own padding."""
        if self.rate == 0 or not self.has_rng("dropout"):
            return x
        keep = keep_mask(self.make_rng("dropout"), x.shape, self.rate, parts, unpadded)
        return jnp.where(keep, x * (1 / (1 - self.rate)), 0)
