"""Named arrays in safetensors files."""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from caem_jax import files
from caem_jax.errors import CaemError


def save(path: files.Path, arrays: Mapping[str, np.ndarray]) -> None:
    # The writer silently stores wrong values for arrays that are not C-contiguous.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    files.write_bytes(path, safetensors.numpy.save(contiguous))


def load(path: files.Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise CaemError(f"{path} is damaged ({error}). Copy or make it again.") from error
