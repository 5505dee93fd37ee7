"""Reads and writes PyTorch files as NumPy arrays. The only module that imports torch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from caem_jax import files
from caem_jax.errors import CaemError, import_extra


def load(path: files.Path) -> Any:
    """Loads tensors and plain containers only, so a file cannot run code."""
    torch = import_extra("torch", "torch", f"Reading {path}")
    if not path.exists() or path.is_dir():
        raise CaemError(f"There is no file {path}. Check the path.")
    try:
        with path.open("rb") as file:
            content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        raise CaemError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}). "
            "Download it again, or save the tensors alone with torch.save."
        ) from error

    def to_numpy(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
        return {key: to_numpy(item) for key, item in value.items()} if isinstance(value, Mapping) else value

    return to_numpy(content)


def save(path: files.PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    torch = import_extra("torch", "torch", f"Writing {path}")
    with files.atomic_file(path) as partial, partial.open("wb") as file:
        torch.save({name: torch.from_numpy(np.array(array, order="C")) for name, array in arrays.items()}, file)
