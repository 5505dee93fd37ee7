"""The benchmarks, the made-up demo among them: their splits, shifts and metrics, and where their files come from."""

import csv
import dataclasses
import io
import itertools
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.data.downloads import RemoteFile
from caem_jax.files import PathLike
from caem_jax.keys import key
from caem_jax.readers.annotations import Query

ANNOTATIONS = "annotations"
FEATURES = "made_up_features.hdf5"
WORD_VECTORS = "made_up_vectors.txt"
FEATURE_WIDTH = 32
WORD_WIDTH = 24
NOISE = 0.8
EARLY_ENDS_BY = 0.45
LATE_STARTS_AT = 0.55
ACTIONS = ("opens", "closes", "cleans")
THINGS = ("door", "window", "box", "cupboard")
PHRASINGS = ("a person {} the {}", "someone {} a {}", "the person slowly {} the {}")


def ensure_demo(videos: int, bias: float) -> files.Path:
    """The folder of the demo set with `videos` training videos, made on first use."""
    folder = files.cache_dir() / f"demo_1_{videos}_{bias:g}"
    with files.locked(folder.with_name(f".{folder.name}.lock")):
        if not (folder / WORD_VECTORS).exists():
            write_demo(folder, videos, bias)
    return folder


def write_demo(folder: files.Path, videos: int, bias: float) -> None:
    """Each video shows one event early and another late, and its query names one of them.

    That is the early one with chance `bias` in train, val and test_iid, and never in test_ood.
    """
    import h5py  # `score` reads the table of benchmarks, and must start quickly.

    random = np.random.default_rng(0)
    events = list(itertools.product(ACTIONS, THINGS))
    looks = {word: random.normal(size=FEATURE_WIDTH) for word in (*ACTIONS, *THINGS)}
    held_out = max(videos // 8, 4)
    sizes = {"train": videos, "val": held_out, "test_iid": held_out, "test_ood": held_out}

    def make_video(is_early: bool) -> tuple[np.ndarray, dict[str, Any]]:
        duration = round(random.uniform(24, 48), 2)
        instants = (np.arange(round(duration)) + 0.5) / round(duration)
        rows = 0.5 * random.normal(size=FEATURE_WIDTH) + NOISE * random.normal(size=(len(instants), FEATURE_WIDTH))
        # The two events share no word, so that a masked word leaves the query unambiguous.
        pair = zip(random.permutation(ACTIONS), random.permutation(THINGS), strict=False)
        shown = []
        for (low, high), event in zip(((0, EARLY_ENDS_BY), (LATE_STARTS_AT, 1)), pair, strict=False):
            length = random.uniform(0.15, 0.3)
            start = random.uniform(low, high - length)
            rows[(instants >= start) & (instants < start + length)] += 0.7 * (looks[event[0]] + looks[event[1]])
            span = [round(duration * start, 2), round(duration * (start + length), 2)]
            shown.append({"timestamps": [span], "sentences": [random.choice(PHRASINGS).format(*event)]})
        return rows.astype(np.float32), {"duration": duration} | shown[0 if is_early else 1]

    packed = io.BytesIO()  # Writing to the disk itself, h5py can swallow a full disk when it closes the file.
    with h5py.File(packed, "w") as file:
        for split, count in sizes.items():
            entries = {}
            for index in range(count):
                name = f"made_up_{split}_{index}"
                file[name], entries[name] = make_video(random.random() < bias and split != "test_ood")
                file[name].attrs["duration"] = entries[name]["duration"]
            files.write_json(folder / ANNOTATIONS / f"{split}.json", entries)
    files.write_bytes(folder / FEATURES, packed.getvalue())
    words = sorted({word for phrasing in PHRASINGS for event in events for word in phrasing.format(*event).split()})
    lines = (" ".join([word, *(f"{value:.4f}" for value in random.normal(size=WORD_WIDTH))]) for word in words)
    files.write_text(folder / WORD_VECTORS, "\n".join(lines) + "\n")


GLOVE = RemoteFile("https://nlp.stanford.edu/data/glove.840B.300d.zip")

_VIDEOX = "https://github.com/microsoft/VideoX/tree/master"
_CD_TESTS = ("test_iid", "test_ood")
_CG_TESTS = ("test_trivial", "novel_composition", "novel_word")
USUAL_SHIFTS = (("test_ood", "test_iid"), ("novel_composition", "test_trivial"), ("novel_word", "test_trivial"))


class FeatureFile(NamedTuple):
    """Features that only a person can download."""

    names: tuple[str, ...]
    what: str
    width: int
    page: str = f"{_VIDEOX}/2D-TAN"
    streams: tuple[str, ...] = ()  # If the download is a folder: its folders of video features, which are joined,
    text: str = ""  # and that of the queries' features.
    clips: int = 0  # The most rows that its publisher's loader takes from a stream.
    other_names: tuple[str, ...] = ()  # of such features from other publishers


I3D = FeatureFile(
    ("charades_i3d_rgb_25fps.hdf5", "i3d_adam_epoch16_25fps.hdf5"),
    "Charades' I3D features",
    1024,
    f"{_VIDEOX}/MS-2D-TAN",
    other_names=("i3d_features.hdf5", "i3d_charades_features.hdf5"),
)
C3D = FeatureFile(
    ("sub_activitynet_v1-3.c3d.hdf5",),
    "ActivityNet's C3D features",
    500,
    other_names=("activitynet_c3d_fc6_stride_1s.hdf5",),
)


class UsualSizes(NamedTuple):
    """The made-up inputs of `caem benchmark`."""

    feature_width: int = 1024
    words: int = 11
    rows: int = 48
    word_classes: int = 1290
    training_videos: int = 4564


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """A data set with its splits and metrics. Name a subclass in `data.benchmark`.

    A subclass is a frozen dataclass that gives these fields other defaults, and may define `files` and `metrics`. Its
    fields with a number, a bool or a string as their default are its options.

    Attributes:
        title: Its name in messages.
        tests: The test splits that it must have. A split's file has the split's name in its own.
        features: Features that a person must download, if it has such.
        annotations: Annotation files that download themselves.
        manual_annotations: What to give as `data.annotations`, in words, if there are none.
        shifts: Pairs of a shifted split and the plain one to which its discount ratio refers.
        usual: The sizes of made-up inputs for `caem benchmark`.
        backbone_values: Config values that a built-in backbone takes on this benchmark, by backbone.
        is_made_up: Whether every score must say that the data is made up.
        has_long_moments: Whether `evaluate --shift` leaves out moments of half the video or more, as DCM does.
        submission: The name of a split's file for a test server in QVHighlights' manner, with `{split}` in it.
        sizes: How many queries its published splits have, by which a report tells a subset.
    """

    title: str = "your benchmark"
    tests: tuple[str, ...] = ()
    features: FeatureFile | None = None
    annotations: tuple[RemoteFile, ...] = ()
    manual_annotations: str = "a CSV of video, start, end, query and duration, or a folder of split files"
    shifts: tuple[tuple[str, str], ...] = USUAL_SHIFTS
    usual: UsualSizes = dataclasses.field(default_factory=UsualSizes)
    backbone_values: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict, hash=False)
    is_made_up: bool = False
    has_long_moments: bool = False
    submission: str = ""
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict, hash=False)

    def files(self) -> Mapping[str, PathLike]:
        """Paths under any of "annotations", "features" and "word_vectors", for the `data` keys that are not set."""
        return {}

    def metrics(self, moments: Float[np.ndarray, "queries ranks 3"], queries: Sequence[Query]) -> Mapping[str, float]:
        """Further scores of a split.

        Args:
            moments: [queries, 5, 3], each query's best moments as start, end and score, in seconds. NaN pads.
            queries: The queries, each with its `video`, `sentence`, `duration` and true `windows`.
        """
        return {}


@dataclasses.dataclass(frozen=True)
class Demo(Benchmark):
    """The made-up benchmark, whose files are written on first use."""

    title: str = "the made-up demo data"
    tests: tuple[str, ...] = _CD_TESTS
    is_made_up: bool = True
    videos: int = key("demo.videos", 1280, "The demo's training videos.", least=1, at_inference=True)
    bias: float = key(
        "demo.bias", 0.8, "The chance that a training moment of the demo is early.", least=0, most=1, at_inference=True
    )

    def files(self) -> Mapping[str, PathLike]:
        folder = ensure_demo(self.videos, self.bias)
        names = {"annotations": ANNOTATIONS, "features": FEATURES, "word_vectors": WORD_VECTORS}
        return {kind: folder / name for kind, name in names.items()}


def _published(benchmark: str) -> tuple[RemoteFile, ...]:
    """Its annotation files, each pinned to a commit and a checksum."""
    rows = csv.reader(pathlib.Path(__file__).with_name("annotation_files.csv").read_text().splitlines())
    return tuple(RemoteFile(*remote) for name, *remote in rows if name == benchmark)


_ACTIVITYNET: dict[str, Any] = {
    "usual": UsualSizes(500, 18, 450, 10_728, 10_984),  # 18 words are the bucket that its average query needs.
    "has_long_moments": True,
    "backbone_values": {
        "release": {"model.position_period": 116},
        "tan2d": {"model.clips": 64, "model.layers": 4, "model.kernel": 9, "eval.nms": 0.5},
        "vslnet": {"model.character_embedding": 100},
        "curves": {"model.clips": 64, "model.moment_seconds": 21.0, "model.moment_spread": 1.2},
    },
}

BENCHMARKS = {
    "charades_cd": Benchmark(
        "Charades-CD", _CD_TESTS, I3D, _published("charades_cd"), sizes={"test_iid": 823, "test_ood": 3375}
    ),
    "anet_cd": Benchmark(
        "ActivityNet-CD",
        _CD_TESTS,
        C3D,
        _published("anet_cd"),
        sizes={"test_iid": 3443, "test_ood": 13_578},
        **_ACTIVITYNET,
    ),
    "charades_cg": Benchmark(
        "Charades-CG",
        _CG_TESTS,
        I3D,
        _published("charades_cg"),
        sizes={"test_trivial": 3096, "novel_composition": 3442, "novel_word": 703},
    ),
    "anet_cg": Benchmark(
        "ActivityNet-CG",
        _CG_TESTS,
        C3D,
        _published("anet_cg"),
        sizes={"test_trivial": 15_712, "novel_composition": 12_028, "novel_word": 3944},
        **_ACTIVITYNET,
    ),
    "charades_sta": Benchmark(
        "Charades-STA",
        ("test",),
        I3D,
        manual_annotations="a folder with charades_sta_train.txt, charades_sta_test.txt and, for the durations, "
        "Charades_v1_train.csv and Charades_v1_test.csv (see third_party/README.md)",
        sizes={"test": 3720},
    ),
    "anet_captions": Benchmark(
        "ActivityNet Captions",
        ("test",),
        C3D,
        manual_annotations="a folder with train.json, val_1.json and val_2.json (see third_party/README.md)",
        sizes={"test": 17_031},
        **_ACTIVITYNET,
    ),
    "qvhighlights": Benchmark(
        "QVHighlights",
        ("test",),
        FeatureFile(
            ("features",),
            "the folder in moment_detr_features.tar.gz (8 GB)",
            2816,
            "https://github.com/jayleicn/moment_detr",
            streams=("slowfast_features", "clip_features"),
            text="clip_text_features",
            clips=75,
        ),
        _published("qvhighlights"),
        usual=UsualSizes(2816, 18, 75, 1290, 7100),
        backbone_values={
            "tan2d": {"model.clips": 64, "model.layers": 4, "model.kernel": 9, "eval.nms": 0.5},
            "curves": {"model.clips": 75},
        },
        submission="hl_{split}_submission.jsonl",
        sizes={"val": 1550, "test": 1542},
    ),
    "tacos": Benchmark(
        "TACoS",
        ("test",),
        FeatureFile(
            ("tall_c3d_features.hdf5",),
            "TACoS' C3D features",
            4096,
            other_names=("tall_c3d_64_features.hdf5", "tacos_c3d_fc6_nonoverlap.hdf5"),
        ),
        manual_annotations="a folder with train.json, val.json and test.json (see third_party/README.md)",
        usual=UsualSizes(4096, 12, 500, 1500, 75),
        backbone_values={"tan2d": {"model.clips": 128, "model.layers": 8, "model.kernel": 5}},
    ),
    "demo": Demo(),
    "custom": Benchmark("your own data"),
}
