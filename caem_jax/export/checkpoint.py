"""A model from any checkpoint of a run, finished or not."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from caem_jax import files
from caem_jax.devices import Placement
from caem_jax.errors import CaemError
from caem_jax.inference.grounder import with_inference_overrides
from caem_jax.models.saved import flat_weights
from caem_jax.storage.checkpoints import Checkpoints
from caem_jax.storage.model_folder import SavedModel, load_model
from caem_jax.storage.run_folder import RunFolder
from caem_jax.training.seed_run import checkpoint_arrays
from caem_jax.training.step import Trainer


def model_at_step(folder: files.PathLike, step: int, overrides: Mapping[str, Any] | None = None) -> SavedModel:
    """`overrides` are those that need no retraining, such as the user's own classes."""
    run = RunFolder(folder)
    run.config()  # Refuses what is no run.
    if step not in (steps := run.steps()):
        raise CaemError(
            f"{run.path} has no checkpoint of step {step}; it has {', '.join(map(str, steps)) or 'none'}. "
            "Train with train.keep_checkpoints=0 to keep them all."
        )
    blank = with_inference_overrides(load_model(run.assets), overrides or {})
    state = Trainer(blank.config, blank.sizes, 1, Placement(1, devices=jax.local_devices()[:1])).abstract_state
    with Checkpoints(run.checkpoints, read_only=True) as checkpoints:
        arrays, record = checkpoints.restore(step, checkpoint_arrays(state, state.params))
    origin = blank.origin | {"step": step} | {key: record[key] for key in ("precision",) if key in record}
    return dataclasses.replace(blank, weights=flat_weights(arrays["state"].weights), origin=origin)
