"""The layers that run on every cell of the map, whose hidden values are a model's largest arrays."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from caem_jax.models.dropout import Dropout
from caem_jax.models.event_map import MapBackbone, fill_map
from caem_jax.models.layers import Dense, project

_CACHED_VALUES = 1 << 20  # 4 MB


def through_cells(
    size: MapBackbone, cells: Int[np.ndarray, "c 2"], parts: Float[Array, "3 t b h"], output: Dense
) -> Float[Array, "c b o"]:
    """Fills the map, and applies ReLU, dropout and `output`. For use inside a compact method.

    A CPU takes a few examples at a time, which stay in its cache, and computes them again for the gradient.
    """
    batch, width = parts.shape[2:]
    dropout, at_once = Dropout(size.dropout), max(_CACHED_VALUES // (len(cells) * width), 1)
    if not size.on_cpu or batch < 4 * at_once or batch % at_once or output.is_initializing():
        return output(dropout(nn.relu(fill_map(parts, cells))))

    weights = jax.tree.map(lambda x: x.astype(parts.dtype), output.variables["params"])
    kernel, keep = weights["kernel"], None
    if size.dropout and dropout.has_rng("dropout"):
        kernel, keep = kernel / (1 - size.dropout), dropout(jnp.ones((len(cells), batch, width))) > 0

    @jax.checkpoint
    def of_few(few: tuple[Float[Array, "3 t f h"], Bool[Array, "c f h"] | None]) -> Float[Array, "c f o"]:
        hidden = nn.relu(fill_map(few[0], cells))
        return project(hidden if few[1] is None else jnp.where(few[1], hidden, 0), kernel)

    groups = jax.tree.map(lambda x: jnp.moveaxis(x.reshape(*x.shape[:-2], -1, at_once, width), -3, 0), (parts, keep))
    return jax.lax.map(of_few, groups).swapaxes(0, 1).reshape(len(cells), batch, -1) + weights["bias"][None, None]
