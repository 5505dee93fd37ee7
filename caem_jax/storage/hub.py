"""Fetches a model folder that is named hf://OWNER/NAME or hf://OWNER/NAME@REVISION from the Hugging Face hub."""

import os
import re

from caem_jax import files
from caem_jax.encoders.pretrained import cached_file
from caem_jax.errors import CaemError, quoted
from caem_jax.storage.outputs import MODEL_FILES


def fetch_model(name: files.PathLike, newest_format: int) -> files.Path:
    """Its folder in the hub's cache. Only a model's own files are fetched, all of one commit, so never any code."""
    found = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)(?:@(.+?))?/?", os.fspath(name))
    if not found:
        raise CaemError(
            f"{quoted(os.fspath(name))} names no model. Write hf://OWNER/NAME, or hf://OWNER/NAME@REVISION."
        )
    repository, revision = found.groups()
    description = files.Path(cached_file(repository, MODEL_FILES[0], revision))
    stored = files.read_versioned_json(description, newest_format)
    if stored["format_version"] == 1 or not isinstance(stored.get("checksums"), dict):
        raise CaemError(f"The model {name} has no checksums. Its owner must write it anew with `caem export`.")
    for file in MODEL_FILES[1:]:
        if file in stored["checksums"]:
            cached_file(repository, file, description.parent.name)
    return description.parent
