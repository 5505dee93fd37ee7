"""Dropout whose bits come from an integer hash, which XLA fuses into the op that uses them."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray


@functools.partial(jax.jit, static_argnums=(1, 2))  # traced once a shape
def keep_mask(key: PRNGKeyArray, shape: tuple[int, ...], rate: float) -> Bool[Array, "..."]:
    """True with chance 1 - rate. It hashes each element's global index, so sharding cannot change it."""
    index, stride = jnp.zeros(shape, jnp.uint32), 1
    for axis in reversed(range(len(shape))):
        index += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * jnp.uint32(stride % 2**32)
        stride *= shape[axis]
    seed = jax.random.key_data(key)
    # The key's words enter in different rounds, so two keys never give shifted copies of one mask.
    bits = (index ^ seed[0]) * jnp.uint32(0x9E3779B1)
    bits = ((bits ^ (bits >> 16)) + seed[-1]) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits >= jnp.uint32(min(round(rate * 2**32), 2**32 - 1))


class Dropout(nn.Module):
    """Active exactly when `apply` is given a "dropout" key."""

    rate: float

    @nn.compact
    def __call__(self, x: Float[Array, "*n"]) -> Float[Array, "*n"]:
        if self.rate == 0 or not self.has_rng("dropout"):
            return x
        return jnp.where(keep_mask(self.make_rng("dropout"), x.shape, self.rate), x * (1 / (1 - self.rate)), 0)
