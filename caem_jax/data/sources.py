"""The settings of the data, and where its files are: as given, generated, downloaded, or waiting for a person."""

import dataclasses
import functools
from typing import Any

from caem_jax import files
from caem_jax.data import downloads
from caem_jax.data.benchmarks import BENCHMARKS, Benchmark
from caem_jax.errors import CaemError, argument
from caem_jax.keys import Part, class_name, key

DATA_FILE: dict[str, Any] = {"is_path": True, "on_resume": "same content", "at_inference": True}


def downloads_folder() -> files.Path:
    return files.data_dir() / "downloads"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSettings:
    benchmark_part: Part[Benchmark] = key(
        "data.benchmark",
        "custom",
        "Which splits and downloads to expect. The config sets it.",
        base=Benchmark,
        built_in=BENCHMARKS,
        at_inference=True,
    )
    annotations: str = key(
        "data.annotations", "", "A folder of split files, or one file. Empty means the benchmark's own.", **DATA_FILE
    )
    features: str = key(
        "data.features",
        "",
        "A file or folder, or several streams joined by commas. Empty means the benchmark's manual download.",
        **DATA_FILE,
    )
    clip_subset: bool = key(
        "data.clip_subset",
        False,
        "Whether an empty data.features means Charades' CLIP subset, which downloads itself. The variant clip sets it.",
        on_resume="any",
        at_inference=True,
    )
    video_encoder: str = key(
        "data.video_encoder",
        "",
        "Where the folder of the encoder that extracted the features lies now, if it has moved.",
        is_path=True,
        on_resume="any",
        at_inference=True,
    )
    absent: str = key(
        "data.absent",
        "",
        "Files of queries that are not in their video, joined by commas. They are scored, and never trained on.",
        is_path=True,
        on_resume="any",
        at_inference=True,
    )
    durations: str = key("data.durations", "", "Tables of videos' durations, joined by commas.", **DATA_FILE)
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
    as_moment_detr: bool = key(
        "data.as_moment_detr",
        True,
        "Scale data.text_features to unit length, and cut QVHighlights' streams to one length, as Moment-DETR does.",
        formerly=False,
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

    def check(self) -> None:
        if self.folds == 1 or self.fold >= max(self.folds, 1):
            raise CaemError("Cross-validation needs data.folds of 2 or more, and a data.fold below that.")

    @functools.cached_property
    def benchmark(self) -> Benchmark:
        return self.benchmark_part.make()

    @property
    def benchmark_name(self) -> str:
        return class_name(self.benchmark_part.name)

    def _published_folder(self, entries: tuple[str, ...]) -> files.Path | None:
        """The folder of the benchmark's features as they were published, if it is in use and holds these entries."""
        wanted = self.benchmark.features
        if not (wanted and wanted.streams):
            return None
        paths = files.path_list(self.features) or [downloads_folder() / "manual" / wanted.names[0]]
        return paths[0] if len(paths) == 1 and all((paths[0] / name).is_dir() for name in entries) else None

    def published_text(self) -> files.Path | None:
        """The queries' features, where they come with the videos'."""
        wanted = self.benchmark.features
        folder = wanted and self._published_folder((wanted.text,))
        return folder / wanted.text if wanted and folder else None

    def published_clips(self) -> int:
        """The most rows that a stream gives, if the features are the benchmark's published streams. Otherwise 0."""
        wanted = self.benchmark.features
        if wanted and self.as_moment_detr and all(path.name in wanted.streams for path in self.feature_paths()):
            return wanted.clips
        return 0

    def feature_paths(self) -> list[files.Path]:
        wanted = self.benchmark.features
        if wanted and (folder := self._published_folder(wanted.streams)):
            return [folder / stream for stream in wanted.streams]
        if paths := files.path_list(self.features or str(self.benchmark.files().get("features", ""))):
            return paths
        if self.clip_subset:
            return [downloads.ensure_clip_subset(downloads_folder())]
        if wanted is None:
            raise CaemError(
                f"No features were given. Set {argument('data.features')} to an HDF5 file or a folder of .npy, .npz or "
                ".pt files. `caem extract` makes such a file from videos."
            )
        manual = downloads_folder() / "manual"
        for name in (*wanted.names, *wanted.other_names):
            if (manual / name).exists():
                return [manual / name]
        raise CaemError(
            f"{self.benchmark.title} needs {wanted.what}, which must be downloaded by hand.\n"
            f"  Get:   {' or '.join(wanted.names)}\n"
            f"  From:  {wanted.page}\n"
            f"  Put it in {manual}/, or name it with {argument('data.features', 'PATH')}.\n"
            "These two need no download by hand:\n"
            "  caem --config=charades_cd:small,aligned,clip    (real CLIP features of Charades, 79 MB)\n"
            "  caem --config=demo                              (made-up data)"
        )

    def annotations_path(self) -> files.Path:
        if path := self.annotations or self.benchmark.files().get("annotations"):
            return files.absolute(path)
        if not self.benchmark.annotations:
            wanted = self.benchmark.manual_annotations
            raise CaemError(f"No annotations were given. Set {argument('data.annotations')} to {wanted}.")
        folder = downloads_folder() / f"caem_{self.benchmark_name}"
        for remote in self.benchmark.annotations:
            downloads.fetch(remote, folder, "data.annotations")
        return folder
