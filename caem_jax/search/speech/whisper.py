"""Opens a Whisper checkpoint with faster-whisper. One in transformers' format is converted once, into the cache."""

import functools
import logging
import os
import re
import shutil
from typing import Any

import jax
import numpy as np

from caem_jax import files
from caem_jax.encoders.pretrained import Pretrained
from caem_jax.errors import CaemError, import_extra
from caem_jax.search import DEFAULT_TRANSCRIBER

logger = logging.getLogger(__name__)

# From the names of CTranslate2's weights to those of transformers, in this order. Fused projections become several.
_RENAMINGS = {
    r"layer_(\d+)": r"layers.\1",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    "position_encodings.encodings": "embed_positions.weight",
    "embeddings|projection": "embed_tokens",
    "self_attention": "self_attn",
    "attention": "encoder_attn",
    "attn.layer_norm": "attn_layer_norm",
    "ffn.layer_norm": "final_layer_norm",
    "ffn.linear_0": "fc1",
    "ffn.linear_1": "fc2",
}
_PROJECTIONS = {"self_attention": ["q k v", "out"], "attention": ["q", "k v", "out"]}


class _Checkpoint(Pretrained):
    families = {"whisper": "whisper"}  # noqa: RUF012
    example = DEFAULT_TRANSCRIBER


def model_folder(name: str) -> files.PathLike:
    """Where the model of this name on the hub, or of this folder, lies in CTranslate2's format."""
    import_extra("faster_whisper", "video", "Transcribing")  # before a long download
    checkpoint = _Checkpoint(name)
    checkpoint.tokenizer()  # Without one, the library would download another model's.
    return checkpoint.file("model.bin").parent if checkpoint.has("model.bin") else _converted(checkpoint)


def load_whisper(folder: files.PathLike) -> Any:
    """Its `WhisperModel`, on this process's GPU if that serves, and else on the CPU."""
    from faster_whisper import WhisperModel

    load = functools.partial(WhisperModel, os.fspath(folder), compute_type="auto")
    try:
        model = load(device="cuda", device_index=jax.local_devices()[0].local_hardware_id or 0)
        model.encode(np.zeros((model.model.n_mels, 3000), np.float32))  # Only this looks for CUDA's libraries.
        return model
    except (RuntimeError, ValueError, IndexError) as error:
        reason = f" ({error})" if jax.default_backend() == "gpu" else ""
        logger.info("Transcribing on the CPU, since no GPU can be used%s.", reason)
    try:
        return load(device="cpu", cpu_threads=files.usable_cores())
    except (RuntimeError, ValueError, IndexError) as error:
        raise CaemError(f"The model in {folder} is damaged ({error}). Delete that folder, and get it again.") from error


def _converted(checkpoint: Pretrained) -> files.Path:
    folder = files.user_cache() / "whisper" / checkpoint.description["revision"]
    with files.locked(folder.with_name(f".{folder.name}.lock")):
        if not folder.exists():
            logger.info("Converting %s once, into %s.", checkpoint.description["model"], folder)
            with files.atomic_folder(folder) as partial:
                _specification(checkpoint).save(os.fspath(partial))
                shutil.copyfile(checkpoint.file("tokenizer.json"), partial / "tokenizer.json")
                bands = checkpoint.shape("model.encoder.conv1.weight")[1]
                files.write_text(partial / "preprocessor_config.json", f'{{"feature_size": {bands}}}')
    return folder


def _specification(checkpoint: Pretrained) -> Any:
    """CTranslate2's own converter needs transformers and torch, but its specifications take NumPy's arrays."""
    from ctranslate2.specs import WhisperSpec, model_spec

    path = checkpoint.file("generation_config.json")
    generation = checkpoint.settings(path.name)
    try:
        sizes = [f"{half}_{size}" for half in ("encoder", "decoder") for size in ("layers", "attention_heads")]
        spec = WhisperSpec(*(checkpoint.config[size] for size in sizes))
        first_time = generation["no_timestamps_token_id"] + 1
    except KeyError as error:
        raise CaemError(f"{path.parent} lacks {error}. Copy the JSON files of the model that it was made of.") from None

    def fill(layer: Any, name: str, value: Any) -> None:
        is_optional_but_held = name.endswith(("/bias", "/encodings")) and "projection" not in name
        if value is None or is_optional_but_held:
            setattr(layer, name.rpartition("/")[2], _weight(checkpoint, name.replace("/", ".")))

    model_spec.visit_spec(spec, fill)
    tokenizer = checkpoint.tokenizer()
    times = [f"<|{tick / 50:.2f}|>" for tick in range(spec.get_vocabulary_size() - first_time)]
    spec.register_vocabulary([*map(tokenizer.id_to_token, range(first_time)), *times])
    spec.config.suppress_ids = generation.get("suppress_tokens") or []
    spec.config.suppress_ids_begin = generation.get("begin_suppress_tokens") or []
    spec.config.lang_ids = sorted(generation.get("lang_to_id", {}).values())
    spec.validate()
    spec.optimize("float16")
    return spec


def _weight(checkpoint: Pretrained, name: str) -> np.ndarray:
    names = [name]
    if fused := re.search(r"(\w*attention)\.(linear_(\d))", name):
        names = [name.replace(fused[2], f"{part}_proj") for part in _PROJECTIONS[fused[1]][int(fused[3])].split()]
    parts = []
    for part in names:
        for pattern, replacement in _RENAMINGS.items():
            part = re.sub(pattern, replacement, part)
        is_absent = part.endswith("k_proj.bias")  # Whisper's keys have no bias.
        tensor = checkpoint.tensor("model." + part.replace("k_proj.bias", "v_proj.bias"))
        parts.append(np.zeros_like(tensor) if is_absent else tensor)
    weight = np.concatenate(parts)
    if not np.isfinite(weight).all():
        raise CaemError(f"The weights of {checkpoint.description['model']} are damaged. Download it again.")
    return weight
