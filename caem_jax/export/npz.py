"""Weights under flat, readable names, for NumPy alone."""

import json

import numpy as np

from caem_jax import files
from caem_jax.models.analysis import BRANCH_NAMES
from caem_jax.storage.model_folder import SavedModel, describe


def export_npz(saved: SavedModel, path: files.PathLike) -> None:
    """Each branch's encoder gets its own names. "description" is model.json, as text."""
    arrays = {"description": np.array(json.dumps(describe(saved)))}
    for name, array in saved.weights.items():
        if name.startswith("encoders/"):
            arrays |= {
                branch + name.removeprefix("encoders"): own for branch, own in zip(BRANCH_NAMES, array, strict=False)
            }
        else:
            arrays[name] = array
    with files.atomic_file(path) as partial, partial.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)
