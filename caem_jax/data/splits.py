"""Finds each split's file in a folder, and carves splits by video where there are none."""

import hashlib
import re
from collections.abc import Sequence

from caem_jax import files
from caem_jax.errors import CaemError, some_of
from caem_jax.readers.annotations import Query
from caem_jax.readers.durations import is_durations_file

_SUFFIXES = (".json", ".jsonl", ".txt", ".csv", ".tsv")
# The first pattern that a name holds decides. By custom, ActivityNet Captions' val_2 is its test split.
_PATTERNS = {
    "test_iid": "test_?iid",
    "test_ood": "test_?ood",
    "test_trivial": "trivial",
    "novel_composition": "novel_?composition",
    "novel_word": "novel_?word",
    "train": "train|training",
    "test": "test|testing|val_?2",
    "val": "val|val1|valid|validation|dev",
}
ORDER = ("train", "val", "test", "test_iid", "test_ood", "test_trivial", "novel_composition", "novel_word")


def split_named(name: str) -> str | None:
    plain = re.sub(r"[\W_]+", "_", name.lower())
    return next((split for split, pattern in _PATTERNS.items() if re.search(f"(^|_)({pattern})(_|$)", plain)), None)


def split_files(folder: files.Path) -> dict[str, files.Path]:
    found: dict[str, files.Path] = {}
    for path in files.visible_files(folder):
        if path.suffix.lower() not in _SUFFIXES or is_durations_file(path) or not (split := split_named(path.stem)):
            continue
        if found.setdefault(split, path) != path:
            raise CaemError(f"{folder}: both {found[split].name} and {path.name} could be {split}. Move one away.")
    if not found:
        held = some_of(path.name for path in files.visible_files(folder)) or "nothing"
        raise CaemError(
            f"{folder} has no split file; it holds {held}. Name one train.csv or train.json, or give a file."
        )
    return {split: found[split] for split in ORDER if split in found}


def by_split_column(queries: Sequence[Query], path: files.Path) -> dict[str, list[Query]]:
    names = {name: split_named(name) for name in {query.split for query in queries}}
    if unknown := sorted(name for name, split in names.items() if split is None):
        raise CaemError(f"{path}: the split column holds {unknown[0]!r}. Write train, val or test in every row.")
    return {split: [q for q in queries if names[q.split] == split] for split in ORDER if split in names.values()}


def carve(queries: Sequence[Query], fraction: float, split: str) -> tuple[list[Query], list[Query]]:
    """The queries that stay, and those of `fraction` of the videos. It ignores the seed, so runs compare."""
    videos = sorted({q.video for q in queries}, key=lambda video: hashlib.sha256(f"{split}{video}".encode()).digest())
    taken = set(videos[: max(round(fraction * len(videos)), 1)])
    if len(taken) == len(videos):
        raise CaemError(f"{len(videos)} training video is too few to set {split} aside. Add videos, or a {split} file.")
    return [q for q in queries if q.video not in taken], [q for q in queries if q.video in taken]
