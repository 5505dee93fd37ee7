"""Where a config's files are: as given, generated, downloaded, or waiting for a manual download."""

from ml_collections import ConfigDict

from caem_jax import files
from caem_jax.data import benchmarks, demo, download
from caem_jax.errors import CaemError


def benchmark_of(config: ConfigDict) -> benchmarks.Benchmark:
    if config.data.benchmark not in benchmarks.BENCHMARKS:
        raise CaemError(f"The config key data.benchmark must be one of {', '.join(benchmarks.BENCHMARKS)}.")
    return benchmarks.BENCHMARKS[config.data.benchmark]


def _demo_file(config: ConfigDict, name: str) -> files.Path:
    return demo.ensure_demo(config.demo.videos, config.demo.bias) / name


def _downloads() -> files.Path:
    return files.data_dir() / "downloads"


def feature_paths(config: ConfigDict) -> list[files.Path]:
    if config.data.benchmark == "demo" and not config.data.features:
        return [_demo_file(config, demo.FEATURES)]
    if paths := files.path_list(config.data.features):
        return paths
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
        f"  Put it in {manual}/, or name it with --config.data.features=PATH."
    )


def annotations_path(config: ConfigDict) -> files.Path:
    benchmark = benchmark_of(config)
    if config.data.annotations:
        return files.absolute(config.data.annotations)
    if config.data.benchmark == "demo":
        return _demo_file(config, demo.ANNOTATIONS)
    if not benchmark.annotations:
        raise CaemError(f"No annotations were given. Set --config.data.annotations to {benchmark.manual_annotations}.")
    folder = _downloads() / f"caem_{config.data.benchmark}"
    for remote in benchmark.annotations:
        download.fetch(remote, folder, "data.annotations")
    return folder


def word_vectors_path(config: ConfigDict) -> files.Path:
    if config.data.word_vectors:
        return files.absolute(config.data.word_vectors)
    if config.data.benchmark == "demo":
        return _demo_file(config, demo.WORD_VECTORS)
    return download.fetch(benchmarks.GLOVE, _downloads(), "data.word_vectors")
