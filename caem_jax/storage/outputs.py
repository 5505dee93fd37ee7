"""The one rule for every output: a command replaces only what it can tell that it wrote, and never an input."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Iterable

from caem_jax import files
from caem_jax.errors import CaemError, some_of

RUN_ENTRIES = (
    *("config.json", "check.json", "log.jsonl", "metrics.json", "examples.json"),
    *("assets", "checkpoints", "model", "predictions", "tensorboard", "truth"),
)
_FILE_SUFFIXES = {".zip", ".tar", ".gz", ".tgz", ".npz", ".pt", ".pth", ".pkl", ".h5", ".hdf5", ".safetensors", ".onnx"}
_FILE_SUFFIXES |= {".json", ".jsonl", ".csv", ".html", ".pdf", ".stablehlo", ".mp4"}


@dataclasses.dataclass(frozen=True)
class Kind:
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


RUN = Kind("a run", _is_run, RUN_ENTRIES)


def _remove(path: files.Path) -> None:
    if path.is_dir() and not os.path.islink(path):
        path.rmtree()
    else:
        path.unlink(missing_ok=True)


def remove_leftovers(run: files.Path) -> None:
    """What a killed writer left in a run's folder. Call it only while holding the run's lock."""
    for folder in (run, run / "predictions", run / "truth", run / "model", run / "assets"):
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


def _refuse_inputs(written: list[files.Path], inputs: Iterable[files.PathLike], is_ours: bool) -> None:
    for source in map(files.resolved, inputs):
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
    output: files.PathLike, kind: Kind, inputs: Iterable[files.PathLike] = (), overwrite: bool = False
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
    _refuse_inputs(written, inputs, is_ours)
    for path in written:
        _refuse_parts_of_a_run(path, target if kind is RUN else None)
    if not is_ours and not overwrite:
        raise CaemError(
            f"{some_of(in_the_way, 3)} would be replaced, and it is not {kind.name} that caem-jax wrote. "
            "Choose another place to write, or add --overwrite."
        )
    return target


def clear(folder: files.Path, kind: Kind) -> None:
    """After `claim` with `overwrite`: removes a stranger's entries, for a command that would otherwise read them."""
    for path in () if kind.wrote(folder) else (folder / entry for entry in kind.entries):
        _remove(path)
