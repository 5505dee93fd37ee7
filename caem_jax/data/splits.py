"""Finds each split's file in a folder, and carves splits by video where there are none."""

import hashlib
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from caem_jax import files
from caem_jax.errors import CaemError, some_of
from caem_jax.readers.annotations import Query, is_durations_file

logger = logging.getLogger(__name__)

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
_OPEN_NAME = re.compile(r"(?:^|_)(test(?:\d|_)\w*|(?:ood|iid)(?:(?:\d|_)\w*)?|novel_\w+)$")
ORDER = ("train", "val", "test", "test_iid", "test_ood", "test_trivial", "novel_composition", "novel_word")
Value = TypeVar("Value")


def in_order(by_split: Mapping[str, Value]) -> dict[str, Value]:
    """The usual splits in their usual order, and then the others by name."""
    return {split: by_split[split] for split in (*ORDER, *sorted(by_split)) if split in by_split}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower())


def split_named(name: str, own: Sequence[str] = (), open_names: bool = False) -> str | None:
    """The split that a file's name or a cell stands for. `own` are a benchmark's test splits, of any names.

    With `open_names`, such names as ood1 and test_night are splits of their own.
    """
    plain = _plain(name)
    patterns = {split: _plain(split) for split in sorted(own, key=len, reverse=True) if split not in _PATTERNS}
    patterns |= _PATTERNS
    usual = next((split for split, pattern in patterns.items() if re.search(f"(^|_)({pattern})(_|$)", plain)), None)
    if open_names and usual in (None, "test", "test_iid", "test_ood") and (found := _OPEN_NAME.search(plain)):
        return usual if re.fullmatch(_PATTERNS.get(usual or "", ""), found[1]) else found[1]
    return usual


def split_files(
    folder: files.Path, own: Sequence[str] = (), open_names: bool = False, only: Sequence[str] = ()
) -> dict[str, files.Path]:
    found: dict[str, files.Path] = {}
    for path in files.visible_files(folder):
        if path.suffix.lower() not in _SUFFIXES or is_durations_file(path) or (only and path.name not in only):
            continue
        split = split_named(path.stem, own, open_names)
        if not split:
            if open_names and path.suffix.lower() != ".txt":
                logger.info("%s is no split, and is left out. To make it one, begin its name with test_.", path)
        elif found.setdefault(split, path) != path:
            raise CaemError(f"{folder}: both {found[split].name} and {path.name} could be {split}. Move one away.")
    if not found:
        held = some_of(path.name for path in files.visible_files(folder)) or "nothing"
        raise CaemError(
            f"{folder} has no split file; it holds {held}. Name one train.csv or train.json, or give a file."
        )
    if "test" in own and "test" not in found and len(lone := [name for name in found if name.startswith("test_")]) == 1:
        found["test"] = found.pop(lone[0])
    return in_order(found)


def by_split_column(
    queries: Sequence[Query], path: files.Path, own: Sequence[str] = (), open_names: bool = False
) -> dict[str, list[Query]]:
    names = {name: split_named(name, own, open_names) for name in {query.split for query in queries}}
    if unknown := sorted(name for name, split in names.items() if split is None):
        raise CaemError(f"{path}: the split column holds {unknown[0]!r}. Write train, val or test in every row.")
    return in_order({split: [q for q in queries if names[q.split] == split] for split in names.values() if split})


def _shuffled_videos(videos: Iterable[str], salt: str) -> list[str]:
    return sorted(set(videos), key=lambda video: hashlib.sha256(f"{salt}{video}".encode()).digest())


def fold(queries: Sequence[Query], folds: int, index: int) -> dict[str, list[Query]]:
    """Train and val for one fold of a cross-validation over videos."""
    videos = _shuffled_videos((q.video for q in queries), "fold")
    if len(videos) < folds:
        raise CaemError(f"{len(videos)} videos are too few for {folds} folds. Lower data.folds.")
    taken = set(videos[index::folds])
    return {"train": [q for q in queries if q.video not in taken], "val": [q for q in queries if q.video in taken]}


def first_queries(queries: Sequence[Query], count: int) -> list[Query]:
    """As a person would label them, video by video. A smaller count gives a part of what a larger one gives."""
    place = {video: number for number, video in enumerate(_shuffled_videos((q.video for q in queries), "labels"))}
    return sorted(queries, key=lambda query: place[query.video])[:count]


def carved_videos(videos: Iterable[str], fraction: float, split: str) -> set[str]:
    """That `fraction` of the videos. It ignores the seed, so runs compare."""
    shuffled = _shuffled_videos(videos, split)
    taken = set(shuffled[: max(round(fraction * len(shuffled)), 1)])
    if len(taken) == len(shuffled):
        raise CaemError(f"{len(taken)} training video is too few to set {split} aside. Add videos, or a {split} file.")
    return taken


def carve(queries: Sequence[Query], fraction: float, split: str) -> tuple[list[Query], list[Query]]:
    """The queries that stay, and those of the `carved_videos`."""
    taken = carved_videos((q.video for q in queries), fraction, split)
    return [q for q in queries if q.video not in taken], [q for q in queries if q.video in taken]
