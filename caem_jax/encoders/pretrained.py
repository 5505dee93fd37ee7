"""Finds a checkpoint in a folder or on the Hugging Face hub, and reads the weights that a tower needs."""

import contextlib
import functools
import hashlib
import json
import logging
import pathlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16, in which some checkpoints are saved.
import numpy as np
import safetensors
from jaxtyping import Float, Int

from caem_jax import files
from caem_jax.errors import CaemError, import_extra

logger = logging.getLogger(__name__)

DEFAULT_ENCODER = "google/siglip2-base-patch16-224"
DEFAULT_SPEECH_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

# In order of preference. OpenAI's first CLIP models were published in PyTorch's format alone.
# The last is CTranslate2's, for Whisper.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "model.bin")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tokenizer.json",
    "tokenizer.model",
    "vocabulary.json",
    "vocabulary.txt",
    "modules.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
]


@contextlib.contextmanager
def _client(model: str) -> Iterator[Any]:
    import huggingface_hub

    try:
        yield huggingface_hub
    except Exception as error:  # The hub's client has no one base class for its errors.
        reason = " ".join(str(error).split())[:200]
        raise CaemError(
            f"Could not download {model} ({reason}). Check the name and the network. Or run "
            f"`hf download {model} --local-dir FOLDER` where the hub can be reached, and give that folder "
            "in place of the name."
        ) from error


def cached_file(model: str, name: str, revision: str | None) -> pathlib.Path:
    """One file in its snapshot folder, which is named after the commit. A cached file of a commit needs no network."""
    with _client(model) as hub:
        return pathlib.Path(hub.hf_hub_download(model, name, revision=revision))


def download_rest(model: str, snapshot: pathlib.Path) -> None:
    """Completes a snapshot folder, of which another program may have fetched only a part.

    The names that a commit offers are kept in our cache, so a complete snapshot needs no network.
    """
    listed = files.user_cache() / "hub" / f"{files.digest([model, snapshot.name])}.txt"
    if listed.exists() and all((snapshot / name).is_file() for name in listed.read_text().split()):
        return
    has_weights = any((snapshot / name).is_file() for name in WEIGHT_FILES)
    try:
        with _client(model) as hub:
            listing = hub.model_info(model, revision=snapshot.name, timeout=30)
    except CaemError:
        if not has_weights:
            raise
        logger.warning("The hub cannot be reached, so %s is used as it lies in %s.", model, snapshot)
        return
    offered = {file.rfilename for file in listing.siblings}
    weights = next((name for name in WEIGHT_FILES if name in offered), WEIGHT_FILES[0])
    wanted = [*(name for name in _SMALL_FILES if name in offered), weights]
    with _client(model) as hub:
        if not (snapshot / weights).is_file():
            size = hub.get_hf_file_metadata(hub.hf_hub_url(model, weights, revision=snapshot.name)).size
            licence = getattr(listing.card_data, "license", None) or "none stated"
            logger.info("Downloading %s once: %.2g GB, licence %s.", model, size / 1e9, licence)
        for name in wanted:
            hub.hf_hub_download(model, name, revision=snapshot.name)
    with contextlib.suppress(OSError):  # A read-only cache only costs the listing again.
        files.write_text(listed, "\n".join(wanted))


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

    families = FAMILIES
    example = DEFAULT_ENCODER  # what messages offer in place of a model that does not serve

    def __init__(self, model: str, revision: str | None = None) -> None:
        self._folder = pathlib.Path(model).expanduser()
        on_hub = not self._folder.is_dir()
        if not on_hub:
            model = str(self._folder.resolve())
            found = self._checksum()
        elif model.count("/") == 1 and not model.startswith(("/", ".", "~")):
            self._folder = cached_file(model, "config.json", revision).parent
            found = self._folder.name
        else:
            raise CaemError(
                f"There is no encoder at {model}. Give its folder, wherever that is now, "
                f"or a name such as {self.example}."
            )
        if revision not in (None, found):
            raise CaemError(
                f"The encoder in {model} has changed since training. Put back the one of revision {revision}."
            )
        self.description = {"model": model, "revision": found}
        self.file("config.json")
        self.config = self.settings("config.json")
        kind = str(self.config.get("model_type") if isinstance(self.config, dict) else None)
        if kind == "None" and "lang_ids" in str(self.config):  # CTranslate2 writes no type.
            kind = "whisper"
        if kind not in self.families:
            raise CaemError(
                f"{model} is a model of the type {kind}. Give one of the types {', '.join(self.families)}, "
                f"such as {self.example}."
            )
        self.family = self.families[kind]
        if on_hub:
            download_rest(model, self._folder)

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

    def tokenizer(self) -> Any:
        """It neither pads nor cuts. transformers holds the library below version 1, so both of its APIs serve."""
        import tokenizers

        path = self.file("tokenizer.json")
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # Before version 1, it raises nothing more specific.
            raise CaemError(f"{path} is no tokenizer ({error}). Download it again.") from error
        if tokenizers.__version__.startswith("0."):
            tokenizer.no_padding()
            tokenizer.no_truncation()
            return tokenizer
        tokenizer.padding = None
        tokenizer.truncation = None
        return tokenizer.compile()

    def pieces(self, name: str) -> Any:
        """A tokenizer in SentencePiece's format."""
        import sentencepiece

        path = self.file(name)
        try:
            return sentencepiece.SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError) as error:
            raise CaemError(f"{path} is no tokenizer ({error}). Download it again.") from error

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

    def look_up(self, table: str, ids: Int[np.ndarray, "batch tokens"]) -> Float[np.ndarray, "batch tokens hidden"]:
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
        return self.file(next(filter(self.has, WEIGHT_FILES), WEIGHT_FILES[0]))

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
