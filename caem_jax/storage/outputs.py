"""The one rule for every output: a command replaces only what it can tell that it wrote, and never an input."""

import contextlib
import dataclasses
import json
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from caem_jax import files
from caem_jax.errors import CaemError, argument, some_of

RUN_ENTRIES = (
    *("config.json", "check.json", "log.jsonl", "metrics.json", "examples.json"),
    *("assets", "checkpoints", "model", "predictions", "submission", "tensorboard", "truth"),
)
_FILE_SUFFIXES = {".zip", ".tar", ".gz", ".tgz", ".npz", ".pt", ".pth", ".pkl", ".h5", ".hdf5", ".safetensors", ".onnx"}
_FILE_SUFFIXES |= {".json", ".jsonl", ".csv", ".html", ".pdf", ".stablehlo", ".mp4"}


@dataclasses.dataclass(frozen=True)
class OutputKind:
    """What a command writes. It is a folder if it has `entries`, which are then all that is written in it."""

    name: str
    recognises: Callable[[files.Path], object]  # by content, in this release's outputs and in earlier ones'
    entries: tuple[str, ...] = ()

    def wrote(self, path: files.Path) -> bool:
        with contextlib.suppress(Exception):  # A reader may raise anything at a stranger's file.
            return bool(self.recognises(path))
        return False


def has_keys(path: files.Path, *names: str) -> bool:
    """Whether it is one of our versioned JSON files, with these keys. It may raise if it is not."""
    return {"format_version", *names} <= set(json.loads(path.read_bytes()))


def _is_run(folder: files.Path) -> bool:
    if (folder / "config.json").exists():
        return has_keys(folder / "config.json", "fingerprints")
    return any(has_keys(record, "config", "best_step") for record in folder.glob("checkpoints/*/record/metadata"))


RUN = OutputKind("a run", _is_run, RUN_ENTRIES)


def _remove(path: files.Path) -> None:
    if path.is_dir() and not os.path.islink(path):
        path.rmtree()
    else:
        path.unlink(missing_ok=True)


def remove_leftovers(run: files.Path) -> None:
    """What a killed writer left in a run's folder. Call it only while holding the run's lock."""
    for folder in (run, run / "predictions", run / "submission", run / "truth", run / "model", run / "assets"):
        for path in [*folder.glob(".*.partial"), *folder.glob(".*.old")]:
            if files.writer_of(path):
                _remove(path)


def _holds_something(path: files.Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()


def _is_same(a: files.Path, b: files.Path) -> bool:
    """Hard links and file systems that ignore case give one file several names."""
    is_local = not files.is_remote(a) and not files.is_remote(b)
    return a == b or (is_local and a.exists() and b.exists() and os.path.samefile(a, b))


def _is_within(path: files.Path, folder: files.Path) -> bool:
    return _is_same(path, folder) or any(_is_same(parent, folder) for parent in _parents(path))


def _parents(path: files.Path) -> list[files.Path]:
    return list(path.parents)[: -2 if files.is_remote(path) else None]  # not gs:// itself


def refuse_inputs(
    written: Sequence[files.PathLike], inputs: Iterable[files.PathLike | None], is_ours: bool = True
) -> None:
    for source in map(files.resolved, filter(None, inputs)):
        for path in map(files.resolved, written):
            if _is_within(source, path) or (not is_ours and path.exists() and _is_within(path, source)):
                raise CaemError(
                    f"Writing {path} would replace an input of this command, {source}. Choose another place to write."
                )


def _refuse_parts_of_a_run(path: files.Path, own_run: files.Path | None) -> None:
    for run in _parents(path)[:3]:
        entry, *rest = path.parts[len(run.parts) :]
        is_taken = entry in RUN_ENTRIES and (not rest or entry in ("model", "assets", "checkpoints") or path.exists())
        if is_taken and run != own_run and RUN.wrote(run):
            raise CaemError(
                f"{path} belongs to the run in {run}, which must stay whole. Choose another place to write."
            )


def claim(
    output: files.PathLike, kind: OutputKind, inputs: Iterable[files.PathLike | None] = (), overwrite: bool = False
) -> files.Path:
    """Call it before the work. It returns where to write, which for a link is the link's target."""
    target = files.resolved(output)
    if not kind.entries and target.is_dir():
        raise CaemError(f"{target} is a folder. Give the name of a file to write.")
    if kind.entries and target.exists() and not target.is_dir():
        raise CaemError(f"{target} is a file, and {kind.name} is a folder. Give the name of a folder.")
    if kind.entries and not target.exists() and target.suffix.lower() in _FILE_SUFFIXES:
        raise CaemError(f"{kind.name.capitalize()} is a folder, and {target.name} names a file. Leave out the suffix.")
    written = [target / entry for entry in kind.entries] or [target]
    in_the_way = [path for path in written if _holds_something(path) or (not kind.entries and path.exists())]
    is_ours = not in_the_way or kind.wrote(target)
    refuse_inputs(written, inputs, is_ours)
    for path in written:
        _refuse_parts_of_a_run(path, target if kind is RUN else None)
    if not is_ours and not overwrite:
        raise CaemError(
            f"{some_of(in_the_way, 3)} would be replaced, and it is not {kind.name} that caem-jax wrote. Choose "
            f"another place to write, or add {argument('overwrite', True)}."
        )
    return target


def clear(folder: files.Path, kind: OutputKind) -> None:
    """After `claim` with `overwrite`: removes a stranger's entries, for a command that would otherwise read them."""
    for path in () if kind.wrote(folder) else (folder / entry for entry in kind.entries):
        _remove(path)


MODEL_FILES = ("model.json", "weights.safetensors", "words.json", "words.safetensors", "spare.safetensors")
CARD_FILE = "README.md"
SEAL = "caem-jax " + 16 * "0"
_PLOT_MARK = b"Plotted by caem-jax "


def sealed(text: str) -> str:
    """Turns the `SEAL` in a text into the text's checksum, so that the file is the user's once they have edited it."""
    return text.replace(SEAL, f"caem-jax {files.digest_bytes(text.encode(errors='replace'))}", 1)


def _is_sealed(path: files.Path) -> bool:
    text = path.read_bytes().decode()
    seals = re.findall(r"caem-jax [0-9a-f]{16}", text)
    return any(sealed(text.replace(seal, SEAL, 1)) == text for seal in seals)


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
    splits = {*metrics["splits"], *(metrics.get("unscored") or _unscored_before_format_3(metrics["notes"]))}
    return [path for path in folder.glob("predictions/*.jsonl") if path.stem in splits]


def _unscored_before_format_3(notes: list[str]) -> list[str]:
    """The migration. Such a split was named only in a note, whose words can no longer change."""
    return [note.removesuffix(" has no labels, so it has no scores.") for note in notes]


def evaluation(splits: list[str]) -> OutputKind:
    written = ("metrics.json", *(f"predictions/{split}.jsonl" for split in splits))

    def recognises(folder: files.Path) -> bool:
        own = {folder / "metrics.json", *evaluation_files(folder)}
        present = {folder / name for name in written if (folder / name).exists()}
        return has_keys(folder / "metrics.json", "splits", "conventions") and present <= own

    return OutputKind("an evaluation", recognises, written)


MODEL = OutputKind("a model", lambda folder: has_keys(folder / "model.json", "config", "sizes"), MODEL_FILES)
NPZ = OutputKind("an export of weights", _is_npz)
STABLEHLO = OutputKind("a StableHLO export", _is_stablehlo)
ANALYSIS = OutputKind("an analysis export", lambda path: {"format_version", "split", "model"} <= set(_attributes(path)))
TORCH = OutputKind("a state dict", _is_state_dict)
EXPORTS = {"model": MODEL, "npz": NPZ, "stablehlo": STABLEHLO, "analysis": ANALYSIS, "torch": TORCH}
FEATURES = OutputKind("a file of extracted features", lambda path: "caem_extractor" in _attributes(path))
PICTURE = OutputKind("a plot", _is_plot)
CARD = OutputKind("a model card", _is_sealed)
TIMELINE = OutputKind("a timeline", _is_sealed)


FORMAT_VERSION = 1
LISTING = ".report.json"
_OWN_FILE = re.compile(r"(tables|figures)/\w+\.(md|csv|tex|png|pdf)")
_FIRST_RELEASE = r"_(scores|paired|lambda|densities|phi|learning|by_position|cases_\w+|tca)\.\w+"


def is_report(folder: files.Path) -> bool:
    page = folder / "index.html"
    return page.exists() and not page.is_dir() and b"<title>caem-jax report</title>" in page.read_bytes()[:1000]


def _old_files(folder: files.Path) -> set[str]:
    with contextlib.suppress(OSError, CaemError, KeyError, TypeError):
        listed = files.read_versioned_json(folder / LISTING, FORMAT_VERSION)["files"]
        return {name for name in listed if _OWN_FILE.fullmatch(name)}
    if not is_report(folder):
        return set()
    # The first release kept no list, but its page names the benchmarks that its files are named after.
    benchmarks = re.findall(r"<h2>(\w+)</h2>", (folder / "index.html").read_bytes().decode(errors="replace"))
    names = (f"{part}/{file.name}" for part in ("tables", "figures") for file in (folder / part).glob("*"))
    own = re.compile(rf"\w+/({'|'.join(benchmarks)}){_FIRST_RELEASE}")
    return {name for name in names if own.fullmatch(name) and _OWN_FILE.fullmatch(name)}


def replace_report(folder: files.Path, contents: Mapping[str, bytes]) -> None:
    """Writes `contents` by their paths within the folder, and removes what only the last report had."""
    old = _old_files(folder)
    # Both reports' files are listed while both may exist, so that a stop in between leaves none forgotten.
    files.write_json(folder / LISTING, {"format_version": FORMAT_VERSION, "files": sorted({*old, *contents})})
    for name, content in contents.items():
        files.write_bytes(folder / name, content)
    for name in old - set(contents):
        (folder / name).unlink(missing_ok=True)
    files.write_json(folder / LISTING, {"format_version": FORMAT_VERSION, "files": sorted(contents)})


# The page is written last, so a report that was stopped half way has only its list of files.
REPORT = OutputKind(
    "a report",
    lambda folder: is_report(folder) if (folder / "index.html").exists() else has_keys(folder / LISTING, "files"),
    ("index.html", "tables", "figures"),
)
