"""A config's annotations and features, read, matched and checked, with no model in sight."""

import dataclasses
import functools
import logging
import math
from collections.abc import Collection, Sequence
from typing import Any

from ml_collections import ConfigDict

from caem_jax import files
from caem_jax.config.keys import Settings, key
from caem_jax.data import sources, splits
from caem_jax.data.scan import Scan, scan_features
from caem_jax.errors import CaemError, some_of
from caem_jax.readers import documents
from caem_jax.readers.annotations import Annotations, Query, read_annotations
from caem_jax.readers.features import Features

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CorpusSettings(Settings):
    durations: str = key("data.durations", "", "Tables of videos' durations, joined by commas.", **sources.DATA_FILE)
    fields: str = key(
        "data.fields",
        "",
        "Where each value lies in the annotations, as in video=vid_name,query=desc,start=ts[0],end=ts[1].",
        at_inference=True,
    )
    unit: str = key(
        "data.unit",
        "",
        "The unit of the annotations' times: seconds, ms, percent, fraction or frames:RATE.",
        at_inference=True,
    )
    encoding: str = key(
        "data.encoding",
        "",
        "The encoding of annotations that are not UTF, where the guess is wrong.",
        at_inference=True,
    )
    feature_arrays: str = key(
        "data.feature_arrays", "", "Which of a video's named arrays to use, as in rgb or rgb,flow.", at_inference=True
    )
    transpose_features: bool = key(
        "data.transpose_features", False, "Whether the features are stored as [width, time].", at_inference=True
    )
    skip_missing: bool = key(
        "data.skip_missing", False, "Go on without the queries whose video has no features.", at_inference=True
    )
    center: bool = key("data.center", False, "Subtract each video's mean row before rows are scaled to unit length.")
    val_fraction: float = key(
        "data.val_fraction",
        0.1,
        "The share of training videos that becomes val, where there is no val split.",
        above=0,
        below=1,
        at_inference=True,
    )
    test_fraction: float = key(
        "data.test_fraction",
        0.1,
        "The share of a single file's videos that becomes the test split.",
        least=0,
        below=1,
        at_inference=True,
    )
    split_names: str = key(
        "data.split_names",
        "open",
        "Whether a file such as ood1.json or test_night.csv is a split of that name, or only the usual names count.",
        choices=("open", "usual"),
        formerly="usual",
        at_inference=True,
    )
    folds: int = key(
        "data.folds",
        0,
        "Cross-validate: part the videos of train and val into this many folds, and leave the test splits out.",
        least=0,
    )
    fold: int = key("data.fold", 0, "The fold that serves as val, from 0.", least=0)
    train_queries: int = key(
        "data.train_queries", 0, "Train on only this many queries, taken video by video. 0 takes all.", least=0
    )

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        settings = cls.of(config)
        if settings.folds == 1 or settings.fold >= max(settings.folds, 1):
            raise CaemError("Cross-validation needs data.folds of 2 or more, and a data.fold below that.")


@dataclasses.dataclass(frozen=True)
class Corpus:
    config: ConfigDict
    files: dict[str, Annotations]  # as read: by split, or under "all" for a single file
    splits: dict[str, list[Query]]  # the queries that have features
    missing: dict[str, list[Query]]  # the others, by the keys of `files`
    carved: list[str]  # the splits that were carved from train
    features: Features
    scan: Scan

    @property
    def tests(self) -> list[str]:
        return [split for split in self.splits if split not in ("train", "val")]

    def queries(self) -> list[Query]:
        return [query for queries in self.splits.values() for query in queries]

    def usable_queries(self) -> list[Query]:
        """All queries with features, whichever of them this config uses."""
        absent = {query.video for queries in self.missing.values() for query in queries}
        return [query for file in self.files.values() for query in file.queries if query.video not in absent]

    def sentences(self) -> list[str]:
        return [query.sentence for query in self.usable_queries()]

    def fingerprints(self) -> dict[str, str]:
        read = {name: [query[:3] + query[4:5] for query in file.queries] for name, file in self.files.items()}
        durations = [query.duration for query in self.queries()]
        return {
            "annotations": files.digest(read),
            "features": files.digest([self.scan.fingerprint, durations]),
        }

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
        notes, settings = [], CorpusSettings.of(self.config)
        if sources.benchmark_of(self.config).is_made_up:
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


def load_corpus(config: ConfigDict, *, tolerate_missing: bool = False, whole_file: bool = False) -> Corpus:
    """Reads and checks everything but the word vectors. `whole_file` leaves a single file unsplit, as "all"."""
    settings = CorpusSettings.of(config)
    features = Features(
        sources.feature_paths(config), arrays=settings.feature_arrays, transpose=settings.transpose_features
    )
    path = sources.annotations_path(config)
    if not path.exists():
        raise CaemError(f"There are no annotations at {path}. Check data.annotations.")
    has_split_files = path.is_dir() and not documents.per_video_files(path)
    paths = splits.split_files(path, *_naming(config)) if has_split_files else {"all": path}
    duration_files, stored = files.path_list(settings.durations), functools.cache(features.durations)
    read = {
        name: read_annotations(
            file,
            duration_files=duration_files,
            more_durations=stored,
            fields=settings.fields,
            unit=settings.unit,
            encoding=settings.encoding,
        )
        for name, file in paths.items()
    }

    videos = {query.video for file in read.values() for query in file.queries}
    present = {video for video in videos if video in features}
    if len(present) < len(videos) and not (present and (settings.skip_missing or tolerate_missing)):
        error = missing_videos_error(features, len(videos), videos - present)
        raise CaemError(" ".join([str(error), *(note for file in read.values() for note in file.notes)]))
    usable = {name: [query for query in file.queries if query.video in present] for name, file in read.items()}
    missing = {name: [query for query in file.queries if query.video not in present] for name, file in read.items()}
    for name, queries in usable.items():
        _require_durations(queries, paths[name])
        if not queries:
            logger.warning("%s: no video has features, so %s is left out.", paths[name], name)
    by_split, carved = _arrange(
        config, {name: queries for name, queries in usable.items() if queries}, path, whole_file
    )
    return Corpus(config, read, by_split, missing, carved, features, scan_features(features, present))


def _naming(config: ConfigDict) -> tuple[Sequence[str], bool]:
    return sources.benchmark_of(config).tests, CorpusSettings.of(config).split_names == "open"


def missing_videos_error(features: Features, total: int, absent: Collection[str]) -> CaemError:
    found = total - len(absent)
    remedy = (
        "Add them, or go on without them with --config.data.skip_missing=true."
        if found
        else f"It holds {some_of(features.videos, 3) or 'no features'}. Check data.features and the video ids."
    )
    return CaemError(
        f"{features.location}: {found:,} of {total:,} videos found; missing {some_of(sorted(absent), 3)}. {remedy}"
    )


def _require_durations(queries: Sequence[Query], path: files.Path) -> None:
    if unknown := sorted({query.video for query in queries if math.isnan(query.duration)}):
        raise CaemError(
            f"{path} gives no duration for {some_of(unknown, 3)}, and feature rows alone cannot tell time. "
            "Add a duration column, or set --config.data.durations to a table of videos and durations."
        )


def _arrange(
    config: ConfigDict, by_split: dict[str, list[Query]], path: files.Path, whole_file: bool
) -> tuple[dict[str, list[Query]], list[str]]:
    settings, carved = CorpusSettings.of(config), []
    if "all" in by_split:
        if any(query.split for query in by_split["all"]):
            by_split = splits.by_split_column(by_split["all"], path, *_naming(config))
        elif whole_file:
            return by_split, []
        else:
            by_split = {"train": by_split["all"]}
            if settings.test_fraction:
                by_split["train"], by_split["test"] = splits.carve(by_split["train"], settings.test_fraction, "test")
                carved.append("test")
    if "train" in by_split and settings.folds:
        by_split, carved = splits.fold(by_split["train"] + by_split.get("val", []), settings.folds, settings.fold), []
    elif "train" in by_split and "val" not in by_split:
        by_split["train"], by_split["val"] = splits.carve(by_split["train"], settings.val_fraction, "val")
        carved.append("val")
    if "train" in by_split and settings.train_queries:
        by_split["train"] = splits.first_queries(by_split["train"], settings.train_queries)
    return splits.in_order(by_split), carved


def require_trainable(corpus: Corpus) -> None:
    where, benchmark = sources.annotations_path(corpus.config), sources.benchmark_of(corpus.config)
    for split in ("train", "val"):
        if split not in corpus.splits or not corpus.splits[split][0].windows:
            raise CaemError(f"{where} has no {split} queries with times and features. Give each a start and an end.")
    if CorpusSettings.of(corpus.config).folds:
        return
    if lacking := [split for split in benchmark.tests if split not in corpus.files and split not in corpus.splits]:
        raise CaemError(
            f"{where} has no file for {', '.join(lacking)}, which {benchmark.title} needs. "
            "Add it, or use --config=custom."
        )
