"""A model from any checkpoint of a run, finished or not."""

import dataclasses

import jax

from caem_jax import files
from caem_jax.devices import Placement
from caem_jax.errors import CaemError
from caem_jax.models.saved import flat_weights
from caem_jax.storage.checkpoints import Checkpoints
from caem_jax.storage.model_folder import SavedModel, load_model
from caem_jax.storage.run_folder import RunFolder
from caem_jax.training.seed_run import checkpoint_arrays
from caem_jax.training.step import Trainer


def model_at_step(folder: files.PathLike, step: int) -> SavedModel:
    run = RunFolder(folder)
    config = run.config()
    steps = sorted(int(entry.name) for entry in run.checkpoints.glob("*") if entry.name.isdecimal())
    if step not in steps:
        raise CaemError(
            f"{run.path} has no checkpoint of step {step}; it has {', '.join(map(str, steps)) or 'none'}. "
            "Train with train.keep_checkpoints=0 to keep them all."
        )
    blank = load_model(run.assets)
    state = Trainer(config, blank.sizes, 1, Placement(1, devices=jax.local_devices()[:1])).abstract_state
    with Checkpoints(run.checkpoints, read_only=True) as checkpoints:
        arrays, record = checkpoints.restore(step, checkpoint_arrays(state, state.params))
    origin = blank.origin | {"step": step} | {key: record[key] for key in ("precision",) if key in record}
    return dataclasses.replace(blank, weights=flat_weights(arrays["state"].weights), origin=origin)
