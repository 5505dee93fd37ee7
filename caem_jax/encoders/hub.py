"""Downloads a checkpoint from the Hugging Face hub, or finds it in the hub's cache."""

import contextlib
import logging
import os
import pathlib
from collections.abc import Iterator
from typing import Any

from caem_jax import files
from caem_jax.errors import CaemError

logger = logging.getLogger(__name__)

# In order of preference. OpenAI's first CLIP models were published in PyTorch's format alone.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SMALL_FILES = [
    "config.json",
    "preprocessor_config.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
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
    listed = cache_folder() / "hub" / f"{files.digest([model, snapshot.name])}.txt"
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


def cache_folder() -> files.Path:
    return files.absolute(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "caem_jax"
