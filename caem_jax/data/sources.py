"""Where a config's files are: as given, generated, downloaded, or waiting for a manual download."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from caem_jax import files
from caem_jax.config import loading, parts
from caem_jax.config.keys import Settings, fill, key, read_by
from caem_jax.data import benchmarks, clip_subset, download
from caem_jax.errors import CaemError

DATA_FILE: dict[str, Any] = {"is_path": True, "on_resume": "same content", "at_inference": True}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sources(Settings):
    benchmark: str = key(
        "data.benchmark",
        "custom",
        "Which splits and downloads to expect. The config sets it.",
        base=benchmarks.Benchmark,
        built_in=benchmarks.BENCHMARKS,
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
    word_vectors: str = key("data.word_vectors", "", "A file of word vectors. Empty downloads GloVe.", **DATA_FILE)


def benchmark_of(config: ConfigDict) -> benchmarks.Benchmark:
    if (name := Sources.of(config).benchmark) not in benchmarks.BENCHMARKS:
        return fill(parts.named("data.benchmark", name), config)
    known = benchmarks.BENCHMARKS[name]
    return fill(type(known), config) if read_by(type(known)) else known


def _downloads() -> files.Path:
    return files.data_dir() / "downloads"


def feature_paths(config: ConfigDict) -> list[files.Path]:
    if paths := files.path_list(Sources.of(config).features or str(benchmark_of(config).files().get("features", ""))):
        return paths
    if Sources.of(config).clip_subset:
        return [clip_subset.ensure_clip_subset(_downloads())]
    wanted, manual = benchmark_of(config).features, _downloads() / "manual"
    if wanted is None:
        raise CaemError(
            "No features were given. Set --config.data.features to an HDF5 file or a folder of "
            ".npy, .npz or .pt files. `caem extract` makes such a file from videos."
        )
    for name in wanted.names:
        if (manual / name).exists():
            return [manual / name]
    raise CaemError(
        f"{benchmark_of(config).title} needs {wanted.what}, which must be downloaded by hand.\n"
        f"  Get:   {' or '.join(wanted.names)}\n"
        f"  From:  {wanted.page}\n"
        f"  Put it in {manual}/, or name it with --config.data.features=PATH.\n"
        "These two need no download by hand:\n"
        "  caem --config=charades_cd:small,aligned,clip    (real CLIP features of Charades, 79 MB)\n"
        "  caem --config=demo                              (made-up data)"
    )


def annotations_path(config: ConfigDict) -> files.Path:
    given = Sources.of(config)
    if path := given.annotations or benchmark_of(config).files().get("annotations"):
        return files.absolute(path)
    benchmark = benchmark_of(config)
    if not benchmark.annotations:
        raise CaemError(f"No annotations were given. Set --config.data.annotations to {benchmark.manual_annotations}.")
    folder = _downloads() / f"caem_{parts.class_name(given.benchmark)}"
    for remote in benchmark.annotations:
        download.fetch(remote, folder, "data.annotations")
    return folder


def word_vectors_path(config: ConfigDict) -> files.Path:
    if path := Sources.of(config).word_vectors or benchmark_of(config).files().get("word_vectors"):
        return files.absolute(path)
    return download.fetch(benchmarks.GLOVE, _downloads(), "data.word_vectors")


def input_paths(config: ConfigDict) -> list[files.Path]:
    """All that a command with this config may read: what the config names, the downloads, and the demo data."""
    return [*loading.input_paths(config), _downloads(), files.data_dir() / "caem_cache"]
