"""Between a model's tree of weights and the flat arrays of a model folder."""

import jax
import numpy as np
from flax import traverse_util

from caem_jax.errors import CaemError, some_of
from caem_jax.models.build import Params, build_model, param_shapes
from caem_jax.models.counterfactual import Counterfactual
from caem_jax.storage.model_folder import SavedModel


def flat_weights(params: Params) -> dict[str, np.ndarray]:
    return traverse_util.flatten_dict(jax.device_get(params), sep="/")


def restore_model(saved: SavedModel) -> tuple[Counterfactual, Params]:
    model = build_model(saved.config, saved.sizes)
    expected = {
        name: leaf.shape for name, leaf in traverse_util.flatten_dict(param_shapes(model, saved.sizes), sep="/").items()
    }
    actual = {name: array.shape for name, array in saved.weights.items()}
    if wrong := sorted(name for name in expected | actual if expected.get(name) != actual.get(name)):
        details = (f"{name} (expected {expected.get(name)}, found {actual.get(name)})" for name in wrong)
        raise CaemError(f"The weights do not fit the model's config: {some_of(details, 3)}. Export the model again.")
    return model, traverse_util.unflatten_dict(saved.weights, sep="/")
