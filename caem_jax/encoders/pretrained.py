"""Finds a checkpoint in a folder or on the Hugging Face hub, and reads the weights that a tower needs."""

import contextlib
import functools
import hashlib
import json
import pathlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16, in which some checkpoints are saved.
import numpy as np
import safetensors
from jaxtyping import Float, Int

from caem_jax.encoders import hub
from caem_jax.errors import CaemError, import_extra

DEFAULT_MODEL = "google/siglip-base-patch16-224"
# The family that reads each `model_type` of a config.json. SigLIP 2 at a fixed resolution calls itself "siglip".
FAMILIES = {
    **dict.fromkeys(("clip", "xclip"), "clip"),
    **dict.fromkeys(("siglip", "siglip2"), "siglip"),
    **dict.fromkeys(("bert", "distilbert", "roberta", "xlm-roberta"), "bert"),
}


class Pretrained:
    """A checkpoint as transformers saves it.

    Args:
        model: A folder, or a name on the hub.
        revision: The revision that it must have, if any.

    Attributes:
        description: The name and the revision, which is a hub commit or the checksum of a folder's weights.
        config: The content of config.json.
        family: "clip", "siglip" or "bert".
    """

    def __init__(self, model: str, revision: str | None = None) -> None:
        self._folder = pathlib.Path(model).expanduser()
        on_hub = not self._folder.is_dir()
        if not on_hub:
            model, found = str(self._folder.resolve()), self._checksum()
        elif model.count("/") == 1 and not model.startswith(("/", ".", "~")):
            self._folder = hub.cached_file(model, "config.json", revision).parent
            found = self._folder.name
        else:
            raise CaemError(
                f"There is no encoder at {model}. Give its folder, wherever that is now, "
                f"or a name such as {DEFAULT_MODEL}."
            )
        if revision not in (None, found):
            raise CaemError(
                f"The encoder in {model} has changed since training. Put back the one of revision {revision}."
            )
        self.description = {"model": model, "revision": found}
        self.file("config.json")
        self.config = self.settings("config.json")
        kind = str(self.config.get("model_type") if isinstance(self.config, dict) else None)
        if kind not in FAMILIES:
            raise CaemError(
                f"{model} is a model of the type {kind}. Give one of the types {', '.join(FAMILIES)}, "
                f"such as {DEFAULT_MODEL}."
            )
        self.family = FAMILIES[kind]
        if on_hub:
            hub.download_rest(model, self._folder)

    def has(self, name: str) -> bool:
        return (self._folder / name).is_file()

    def file(self, name: str) -> pathlib.Path:
        if not self.has(name):
            raise CaemError(f"{self._folder} has no {name}. Give an encoder's folder as transformers saves it.")
        return self._folder / name

    def settings(self, name: str) -> Any:
        """The content of one of the checkpoint's JSON files, or {} if it has no such file."""
        try:
            return json.loads(self.file(name).read_bytes()) if self.has(name) else {}
        except ValueError as error:
            raise CaemError(f"{self._folder / name} is not JSON ({error}). Download it again.") from error

    def tower_config(self, tower: str) -> dict[str, Any]:
        return self.config.get(f"{tower}_config") or {}

    def heads(self, tower: str) -> int:
        return self.tower_config(tower).get("num_attention_heads", 12)

    def weights(self, tower: str, without: str = "") -> dict[str, Any]:
        """The "vision" or "text" weights of CLIP or SigLIP, as `read` gives them, less the one named `without`."""
        prefix = f"{tower}_model."
        return self.read(
            lambda name: name.removeprefix(prefix) if name.startswith(prefix) and name != without else None,
            "encoder.layers.",
        )

    def read(self, rename: Callable[[str], str | None], in_layer: str) -> dict[str, Any]:
        """The weights to which `rename` gives a name. Those named `in_layer` + number are stacked under "layers"."""
        with self._tensors() as tensors:
            stored = {new: tensors[name] for name in tensors if (new := rename(name))}
            parts = [name.removeprefix(f"{in_layer}0.") for name in stored if name.startswith(f"{in_layer}0.")]
            depth = sum(name.startswith(in_layer) for name in stored) // len(parts)
            layers = {part: _stack([stored[f"{in_layer}{n}.{part}"] for n in range(depth)]) for part in parts}
            rest = {name: np.float32(tensor[...]) for name, tensor in stored.items() if not name.startswith(in_layer)}
        return rest | {"layers": layers}

    def tensor(self, name: str) -> Float[np.ndarray, "..."]:
        with self._tensors() as tensors:
            return np.asarray(tensors[name][...], np.float32)

    def look_up(self, table: str, ids: Int[np.ndarray, "b n"]) -> Float[np.ndarray, "b n h"]:
        """Rows of an embedding table. The table stays on disk: SigLIP 2's has 786 MB, and a query needs a few rows."""
        wanted, places = np.unique(ids, return_inverse=True)
        with self._tensors() as tensors:
            rows = np.concatenate([tensors[table][row : row + 1] for row in wanted.tolist()], dtype=np.float32)
            return rows[places.reshape(ids.shape)]

    def shape(self, name: str) -> tuple[int, ...]:
        """A tensor's shape, from the file's header."""
        with self._tensors() as tensors:
            tensor = tensors[name]
            return tensor.shape if isinstance(tensor, np.ndarray) else tuple(tensor.get_shape())

    def names(self) -> list[str]:
        with self._tensors() as tensors:
            return list(tensors)

    def _weight_file(self) -> pathlib.Path:
        return self.file(next(filter(self.has, hub.WEIGHT_FILES), hub.WEIGHT_FILES[0]))

    def _checksum(self) -> str:
        with self._weight_file().open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @contextlib.contextmanager
    def _tensors(self) -> Iterator[dict[str, Any]]:
        """Each tensor by name, as something that is read from disk when it is sliced."""
        path = self._weight_file()
        try:
            if path.suffix == ".bin":
                yield self._torch_tensors
            else:
                with safetensors.safe_open(path, "np") as file:
                    yield {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, LookupError, ZeroDivisionError) as e:
            raise CaemError(f"{path} lacks weights that are needed, or is damaged ({e}). Download it again.") from e

    @functools.cached_property
    def _torch_tensors(self) -> dict[str, Any]:
        path = self._weight_file()
        torch = import_extra("torch", "torch", f"Reading {path}")
        state = torch.load(path, map_location="cpu", weights_only=True)
        return {name: tensor.float().numpy() for name, tensor in state.items()}


def _stack(tensors: list[Any]) -> Float[np.ndarray, "..."]:
    """Reads one tensor at a time into memory aligned to 64 bytes, which JAX on a CPU then uses without a copy."""
    first = tensors[0][...]
    spare = np.empty(len(tensors) * first.size + 16, np.float32)
    stacked = spare[-spare.ctypes.data % 64 // 4 :][: len(spare) - 16].reshape(len(tensors), *first.shape)
    for layer, tensor in zip(stacked, tensors, strict=True):
        layer[...] = tensor[...]
    return stacked
