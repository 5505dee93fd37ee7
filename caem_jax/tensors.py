"""Named arrays in safetensors and PyTorch files. The only module that imports torch."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from caem_jax import files
from caem_jax.errors import CaemError, import_extra


def save(path: files.Path, arrays: Mapping[str, np.ndarray], private: bool = False) -> None:
    # The writer silently stores wrong values for arrays that are not C-contiguous.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    files.write_bytes(path, safetensors.numpy.save(contiguous), private)


def load(path: files.Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise CaemError(f"{path} is damaged ({error}). Copy or make it again.") from error


def load_torch(path: files.Path) -> Any:
    """Loads tensors and plain containers only, so a file cannot run code."""
    torch = import_extra("torch", "torch", f"Reading {path}")
    if not path.exists() or path.is_dir():
        raise CaemError(f"There is no file {path}. Check the path.")
    try:
        with path.open("rb") as file:
            content = torch.load(file, map_location="cpu", weights_only=True)
    except (MemoryError, SystemError, PermissionError):
        raise  # The file's content is not to blame.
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


def save_torch(path: files.PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    torch = import_extra("torch", "torch", f"Writing {path}")
    content = io.BytesIO()  # Writing to a full disk itself, torch would report only an "unexpected pos".
    torch.save({name: torch.from_numpy(np.array(array, order="C")) for name, array in arrays.items()}, content)
    files.write_bytes(path, content.getvalue())
