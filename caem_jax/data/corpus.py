"""A config's annotations and features, read, matched and checked, with no model in sight."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from caem_jax import files, metrics
from caem_jax.data import splits
from caem_jax.data.sources import DataSettings
from caem_jax.errors import CaemError, argument, some_of
from caem_jax.readers import documents
from caem_jax.readers.annotations import Annotations, Query, read_absent, read_annotations
from caem_jax.readers.features import Features
from caem_jax.readers.fields import VideoIds

logger = logging.getLogger(__name__)

_USUAL_WIDTHS = (400, 500, 512, 768, 1024, 1152, 1408, 1536, 2048, 2304, 4096)


@dataclasses.dataclass(frozen=True)
class FeatureScan:
    """What one reading of all features found."""

    width: int
    rows: dict[str, int]
    fingerprint: str
    notes: list[str] = dataclasses.field(default_factory=list)  # what was mended, and what looks wrong


def scan_features(features: Features, videos: Iterable[str]) -> FeatureScan:
    """Reads every video once. The fingerprint follows the values, so a moved file keeps it."""
    videos = sorted(videos)
    features.refuse_shared(videos)
    memo = files.cache_dir() / f"scan_{files.digest([2, features.signature(), videos])}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        return FeatureScan(**json.loads(memo.read_bytes()))
    content = hashlib.sha256()
    width = 0
    counts: dict[str, int] = {}
    blank = []
    held = []
    for video in tqdm(videos, "Checking features", unit="video", delay=2, disable=None, leave=False):
        rows = features.read(video)
        width = width or rows.shape[1]
        if rows.shape[1] != width:
            swapped = (
                f" They may be stored as [width, time]; if so, give {argument('data.transpose_features', 'true')}."
            )
            raise CaemError(
                f"{features.location}: {video} has shape {rows.shape}, but {videos[0]} is {width} wide. "
                "Rows must be time, and every video must have one width."
                + (swapped if len(rows) == counts[videos[0]] else "")
            )
        counts[video] = len(rows)
        if not (rows[0].any() and rows[-1].any()):
            blank.append(video)
        elif len(rows) > 3 and (rows[-3:] == rows[-1]).all():
            held.append(video)
        content.update(f"{video}{rows.shape}".encode())
        content.update(np.ascontiguousarray(rows).data)
    # `caem extract` neither pads nor transposes, and its rows of zeros are silence.
    doubts = [] if features.extractor else _doubts(features.name, width, counts, blank, held)
    scan = FeatureScan(width, counts, content.hexdigest()[:16], features.repairs() + doubts)
    files.write_bytes(memo, json.dumps(dataclasses.asdict(scan)).encode(), private=True)
    return scan


def _doubts(name: str, width: int, counts: dict[str, int], blank: list[str], held: list[str]) -> list[str]:
    """`blank` videos start or end with a row of zeros, and `held` ones end by repeating a row."""
    notes = []
    lengths = set(counts.values())
    length = lengths.pop() if len(lengths) == 1 and len(counts) > 1 else 0
    if length in _USUAL_WIDTHS or (length >= 128 and length > width and width not in _USUAL_WIDTHS):
        notes.append(
            f"{name}: every video has {length:,} rows of {width:,} numbers, whatever its duration, so the arrays may "
            f"be transposed. If they are stored as [width, time], give {argument('data.transpose_features', 'true')}."
        )
    remedy = "If that is padding, remove it: rows are taken to span the video evenly."
    if blank:
        notes.append(f"{name}: {len(blank):,} videos start or end with rows of zeros ({some_of(blank, 3)}). {remedy}")
    if length and len(held) > len(counts) / 4:
        notes.append(f"{name}: {len(held):,} videos end by repeating a row ({some_of(held, 3)}). {remedy}")
    return notes


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A config's queries by split, with their videos' features."""

    settings: DataSettings
    files: dict[str, Annotations]  # as read: by split, or under "all" for a single file
    splits: dict[str, list[Query]]  # the queries that have features
    missing: dict[str, list[Query]]  # the others, by the keys of `files`
    carved: list[str]  # the splits that were carved from train
    features: Features
    scan: FeatureScan
    absent: list[Query] = dataclasses.field(default_factory=list)  # each with the split of its file, if it has one

    @property
    def has_highlights(self) -> bool:
        return bool(self.settings.benchmark.submission) or any(query.saliency for query in self.queries())

    def asked(self, split: str) -> list[Query]:
        """A split's queries, and then the absent ones of its file or its videos, with ids that no other has."""
        queries = list(self.splits[split])
        videos = {query.video for query in queries}
        ids = {str(query.qid) for query in queries}
        for query in self.absent if queries[0].windows else ():
            has_own_split = query.split in self.splits and query.split != "train"
            if query.split == split if has_own_split else query.video in videos:
                queries.append(query._replace(qid=f"absent_{len(queries)}") if str(query.qid) in ids else query)
                ids.add(str(query.qid))
        return queries

    @property
    def tests(self) -> list[str]:
        return [split for split in self.splits if split not in ("train", "val")]

    def queries(self) -> list[Query]:
        return [query for queries in self.splits.values() for query in queries]

    def usable_queries(self) -> list[Query]:
        """All queries with features, whichever of them this config uses."""
        lacking = {query.video for queries in self.missing.values() for query in queries}
        return [q for file in self.files.values() for q in file.queries if q.video not in lacking] + self.absent

    def fingerprints(self) -> dict[str, str]:
        read = {name: [query[:3] + query[4:5] for query in file.queries] for name, file in self.files.items()}
        durations = [query.duration for query in self.queries()]
        ratings = [query.saliency for file in self.files.values() for query in file.queries]
        return {
            "annotations": files.digest(read),
            "features": files.digest([self.scan.fingerprint, durations]),
        } | ({"saliency": files.digest(ratings)} if any(ratings) else {})

    def describe_features(self) -> dict[str, Any]:
        trained_on = self.splits.get("train") or self.queries()
        return {
            "name": self.features.name,
            "width": self.scan.width,
            "fingerprint": self.scan.fingerprint,
            "extractor": self.features.extractor,
            "longest_video": max(query.duration for query in trained_on),
        }

    def caveats(self) -> list[str]:
        """What must be said wherever a score on this data is printed."""
        notes = []
        settings = self.settings
        if settings.benchmark.is_made_up:
            notes.append("The data is made up: these scores show the method, not accuracy.")
        if settings.folds:
            notes.append(f"Val is one of {settings.folds} folds over the videos of train and val.")
        if settings.train_queries:
            notes.append(f"Training had {len(self.splits.get('train', ())):,} queries (data.train_queries).")
        if missing := sum(map(len, self.missing.values())):
            total = sum(len(file.queries) for file in self.files.values())
            notes.append(
                f"Only {total - missing:,} of {total:,} queries have features, "
                "so these scores are not comparable with the paper's tables."
            )
        return notes + [
            f"There is no {split} file, so {split} was carved from train by video." for split in self.carved
        ]


def read_files(settings: DataSettings, more_durations: Callable[[], dict[str, float]] = dict) -> dict[str, Annotations]:
    """The annotations by split, or under "all" for a single file."""
    path = settings.annotations_path()
    if not path.exists():
        raise CaemError(f"There are no annotations at {path}. Check data.annotations.")
    has_split_files = path.is_dir() and not documents.per_video_files(path)
    # QVHighlights' own folder also holds files whose names would pass for splits.
    published = [remote.url.rpartition("/")[2] for remote in settings.benchmark.annotations]
    only = published if settings.benchmark.submission and all((path / name).exists() for name in published) else ()
    paths = splits.split_files(path, *_naming(settings), only) if has_split_files else {"all": path}
    return {
        name: read_annotations(
            file,
            duration_files=files.path_list(settings.durations),
            more_durations=more_durations,
            fields=settings.fields,
            unit=settings.unit,
            encoding=settings.encoding,
        )
        for name, file in paths.items()
    }


def load_corpus(settings: DataSettings, *, tolerate_missing: bool = False, whole_file: bool = False) -> Corpus:
    """Reads and checks everything but the word vectors. `whole_file` leaves a single file unsplit, as "all"."""
    features = Features(settings.feature_paths(), arrays=settings.feature_arrays, transpose=settings.transpose_features)
    if settings.benchmark.features and not settings.features:
        logger.info("Found the features %s", features.location)
    read = read_files(settings, functools.cache(features.durations))
    clips = settings.published_clips()
    # Cutting a longer video would misplace all its moments.
    if all(query.duration <= clips * metrics.CLIP_SECONDS for file in read.values() for query in file.queries):
        features.most_rows = clips
    videos = {query.video for file in read.values() for query in file.queries}
    present = {video for video in videos if video in features}
    if len(present) < len(videos) and not (present and (settings.skip_missing or tolerate_missing)):
        error = missing_videos_error(features, len(videos), videos - present)
        raise CaemError(" ".join([str(error), *(note for file in read.values() for note in file.notes)]))
    usable = {name: [query for query in file.queries if query.video in present] for name, file in read.items()}
    missing = {name: [query for query in file.queries if query.video not in present] for name, file in read.items()}
    for name, queries in usable.items():
        _require_durations(queries, read[name].path)
        if not queries:
            logger.warning("%s: no video has features, so %s is left out.", read[name].path, name)
    by_split, carved = _arrange(
        settings,
        {name: queries for name, queries in usable.items() if queries},
        settings.annotations_path(),
        whole_file,
    )
    absent = _absent_queries(settings, read, features, [query for queries in usable.values() for query in queries])
    return Corpus(settings, read, by_split, missing, carved, features, scan_features(features, present), absent)


def _absent_queries(
    settings: DataSettings, read: dict[str, Annotations], features: Features, present: Sequence[Query]
) -> list[Query]:
    """Those of the annotations that have features, and those of data.absent that are on the videos of `present`."""
    own = [
        query._replace(split=splits.split_named(query.split, *_naming(settings)) or name)
        for name, file in read.items()
        for query in file.absent
    ]
    durations = {query.video: query.duration for query in present}
    ids = VideoIds(durations, settings.annotations_path())
    of_files = read_absent(files.path_list(settings.absent), settings.encoding)
    placed = [q._replace(video=video, duration=durations[video]) for q in of_files if (video := ids.find(q.video))]
    if of_files and not placed:
        raise CaemError(
            f"No query of {settings.absent} is on a video of the annotations. It begins with {of_files[0].video}. Give "
            f"the absent queries of this data as {argument('absent')} (data.absent in a config)."
        )
    kept = [query for query in own if query.video in features and query.duration > 0] + placed
    if left := len(own) + len(of_files) - len(kept):
        logger.warning("%s absent queries are on videos that are not in use, and are left out.", f"{left:,}")
    return kept


def _naming(settings: DataSettings) -> tuple[Sequence[str], bool]:
    return settings.benchmark.tests, settings.split_names == "open"


def missing_videos_error(features: Features, total: int, absent: Collection[str]) -> CaemError:
    found = total - len(absent)
    remedy = (
        f"Add them, or go on without them with {argument('data.skip_missing', 'true')}."
        if found
        else f"It holds {some_of(features.videos, 3) or 'no features'}. Check data.features and the video ids."
    )
    return CaemError(
        f"{features.location}: {found:,} of {total:,} videos found; missing {some_of(sorted(absent), 3)}. {remedy}"
    )


def _require_durations(queries: Sequence[Query], path: files.Path) -> None:
    if unknown := sorted({query.video for query in queries if math.isnan(query.duration)}):
        raise CaemError(
            f"{path} gives no duration for {some_of(unknown, 3)}, and feature rows alone cannot tell time. Add a "
            f"duration column, or set {argument('data.durations')} to a table of videos and durations."
        )


def _arrange(
    settings: DataSettings, by_split: dict[str, list[Query]], path: files.Path, whole_file: bool
) -> tuple[dict[str, list[Query]], list[str]]:
    carved = []
    if "all" in by_split:
        if any(query.split for query in by_split["all"]):
            by_split = splits.by_split_column(by_split["all"], path, *_naming(settings))
        elif whole_file:
            return by_split, []
        else:
            by_split = {"train": by_split["all"]}
            if settings.test_fraction:
                by_split["train"], by_split["test"] = splits.carve(by_split["train"], settings.test_fraction, "test")
                carved.append("test")
    if "train" in by_split and settings.folds:
        by_split = splits.fold(by_split["train"] + by_split.get("val", []), settings.folds, settings.fold)
        carved = []
    elif "train" in by_split and "val" not in by_split:
        by_split["train"], by_split["val"] = splits.carve(by_split["train"], settings.val_fraction, "val")
        carved.append("val")
    if "train" in by_split and settings.train_queries:
        by_split["train"] = splits.first_queries(by_split["train"], settings.train_queries)
    return splits.in_order(by_split), carved


def require_trainable(corpus: Corpus) -> None:
    where = corpus.settings.annotations_path()
    benchmark = corpus.settings.benchmark
    for split in ("train", "val"):
        if split not in corpus.splits or not corpus.splits[split][0].windows:
            raise CaemError(f"{where} has no {split} queries with times and features. Give each a start and an end.")
    if corpus.settings.folds:
        return
    if lacking := [split for split in benchmark.tests if split not in corpus.files and split not in corpus.splits]:
        raise CaemError(
            f"{where} has no file for {', '.join(lacking)}, which {benchmark.title} needs. Add it, or use "
            f"{argument('config', 'custom')}."
        )
