"""How each kind of output is recognised by its content. A report is recognised in its own package."""

import json
import os
import zipfile
import zlib
from typing import Any

from caem_jax import files
from caem_jax.storage.outputs import Kind, has_keys

MODEL_FILES = ("model.json", "weights.safetensors", "words.json", "words.safetensors", "spare.safetensors")
_PLOT_MARK = b"Plotted by caem-jax "


def _attributes(path: files.Path) -> dict[str, Any]:
    import h5py

    with h5py.File(path.open("rb") if files.is_remote(path) else os.fspath(path), "r") as file:
        return dict(file.attrs)


def _is_npz(path: files.Path) -> bool:
    import numpy as np

    with path.open("rb") as file:
        return {"format_version", "sizes"} <= set(json.loads(str(np.load(file, allow_pickle=False)["description"])))


def _is_stablehlo(path: files.Path) -> bool:
    import jax

    with path.open("rb") as file:
        is_flat_buffer = int.from_bytes(file.read(4), "little") < 256  # It begins with a short offset.
    return is_flat_buffer and jax.export.deserialize(bytearray(path.read_bytes())).fun_name == "propose"


def _is_state_dict(path: files.Path) -> bool:
    """Saved to a path, as the authors save it, the folder inside would have the file's name."""
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        return b"bert_layer.iou_mask_map" in archive.read("archive/data.pkl")


def marked_plot(picture: bytes, kind: str) -> bytes:
    """Adds a comment with a checksum. A plain mark would survive an edit, and pass into a paper that holds the plot."""
    at = {"png": len(picture) - 12, "pdf": picture.rfind(b"startxref"), "svg": len(picture)}[kind]
    mark = _PLOT_MARK + files.digest_bytes(picture[:at]).encode()
    chunk = b"tEXtComment\0" + mark
    comment = {
        "png": (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4),
        "pdf": b"%" + mark + b"\n",
        "svg": b"<!-- " + mark + b" -->\n",
    }[kind]
    return picture[:at] + comment + picture[at:]


def _is_plot(path: files.Path) -> bool:
    content = path.read_bytes()
    at = content.rindex(_PLOT_MARK)
    checksums = (files.digest_bytes(content[: at - opening]).encode() for opening in (16, 1, 5))  # as above
    return len(content) - at < 80 and any(_PLOT_MARK + checksum in content[at:] for checksum in checksums)


def evaluation_files(folder: files.Path) -> list[files.Path]:
    """The predictions that belong to the metrics.json in a folder."""
    metrics = json.loads((folder / "metrics.json").read_bytes())
    unlabelled = (note.partition(" has no labels")[0] for note in metrics["notes"] if " has no labels" in note)
    names = {f"{split}.jsonl" for split in (*metrics["splits"], *unlabelled)}
    return [path for path in folder.glob("predictions/*.jsonl") if path.name in names]


def evaluation(splits: list[str]) -> Kind:
    written = ("metrics.json", *(f"predictions/{split}.jsonl" for split in splits))

    def recognises(folder: files.Path) -> bool:
        own = {folder / "metrics.json", *evaluation_files(folder)}
        present = {folder / name for name in written if (folder / name).exists()}
        return has_keys(folder / "metrics.json", "splits", "conventions") and present <= own

    return Kind("an evaluation", recognises, written)


MODEL = Kind("a model", lambda folder: has_keys(folder / "model.json", "config", "sizes"), MODEL_FILES)
NPZ = Kind("an export of weights", _is_npz)
STABLEHLO = Kind("a StableHLO export", _is_stablehlo)
ANALYSIS = Kind("an analysis export", lambda path: {"format_version", "split", "model"} <= set(_attributes(path)))
TORCH = Kind("a state dict", _is_state_dict)
FEATURES = Kind("a file of extracted features", lambda path: "caem_extractor" in _attributes(path))
PICTURE = Kind("a plot", _is_plot)
