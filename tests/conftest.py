import importlib.metadata
import os

# Before JAX loads: stay on the CPU, and ask no cloud service anything.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true", JAX_NUMPY_RANK_PROMOTION="raise")
# Tests spend their time tracing and compiling tiny programs, and these settings cut most of that. XLA aborts at a flag
# that it does not know, so the last is given only to the release that CI pins.
QUICK_XLA = ["backend_optimization_level=0", "llvm_disable_expensive_passes=true", "cpu_parallel_codegen_split_count=1"]
if importlib.metadata.version("jaxlib").startswith("0.10."):
    QUICK_XLA.append("cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(f"--xla_{flag}" for flag in QUICK_XLA))
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin on the other workers' cores.

import gc
import pathlib
from unittest import mock

import child_processes.sitecustomize
import hypothesis
import jaxtyping
import pytest
import shared_programs

# Every annotation of the packages that handle arrays is checked on each call, shapes included.
CHECKED = ["batch", "metrics", "spans", "encoders", "inference", "backbones", "paper"]
CHECKED += [
    "data.augmentations",
    "data.batches",
    "data.excerpts",
    "data.feeds",
    "data.footage",
    "data.moved_labels",
    "data.pooling",
    "data.recipes",
    "search.speech.transcriber",
    "search.speech.whisper",
]
jaxtyping.install_import_hook([f"caem_jax.{name}" for name in CHECKED], "typechecking.checker")

from helpers import TINY, flags

from caem_jax.main import main

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=100,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")

# Workers take whole files, in order. These are long or mostly wait, so at the end they would leave a core idle.
FIRST = ["test_processes", "test_install", "test_seeds", "test_slurm", "test_accelerators", "test_backbones"]
FIRST += ["test_serve_page", "test_learning", "test_training", "test_extending", "test_precision", "test_launchers"]


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would put the files with few tests last.


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: FIRST.index(item.path.stem) if item.path.stem in FIRST else len(FIRST))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    with shared_programs.sharing():
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Prepared data, compiled programs and the token go to temporary folders. Parallel workers share the second."""
    import jax

    base = tmp_path_factory.getbasetemp()
    cache = os.environ.get("CAEM_TEST_CACHE") or str(
        (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "xla"
    )
    os.environ.update(
        TFDS_DATA_DIR=str(base / "tfds"), JAX_COMPILATION_CACHE_DIR=cache, XDG_STATE_HOME=str(base / "state")
    )
    # The index moves too, but downloaded encoders stay where they are.
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", os.path.join(user_cache, "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(base / "cache")
    jax.config.update("jax_compilation_cache_dir", cache)
    paths = [os.path.dirname(child_processes.sitecustomize.__file__), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


@pytest.fixture(scope="module", autouse=True)
def survivors_are_frozen():
    """pytest and Hypothesis ask for whole collections, each of which would walk all that JAX has ever cached."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def caem(capsys):
    """Runs a command in this process, checks its exit status, and returns its output."""

    def run(*argv, status=0):
        capsys.readouterr()
        code = main([str(word) for word in argv])
        output = capsys.readouterr()
        assert code == status, output.err
        return output

    return run


@pytest.fixture
def write(tmp_path):
    def write_file(name, content, encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return write_file


@pytest.fixture
def blank_figures():
    """Figures are made but not rendered, which takes most of a report's time."""
    with mock.patch("caem_jax.evaluation.report.canvas.render", return_value=b""):
        yield


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, private_folders):
    """A finished run on made-up data. Tests must not change it."""
    folder = tmp_path_factory.mktemp("tiny") / "run"
    assert main(["--config=demo", *flags(TINY), f"--workdir={folder}"]) == 0
    return folder


@pytest.fixture(autouse=True)
def tiny_run_stays_unchanged(request):
    """Otherwise a later test would fail, and only when the same worker happens to run both."""
    if "tiny_run" not in request.fixturenames:
        yield
        return
    folder = request.getfixturevalue("tiny_run")

    def written():
        return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}

    before = written()
    yield
    assert written() == before, "Work on a copy of tiny_run."


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("CAEM_TEST_DATA"):
        pytest.skip("CAEM_TEST_DATA does not name a folder of real data")
    return pathlib.Path(os.environ["CAEM_TEST_DATA"])


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """The folder of a tiny encoder that knows red, green and blue."""
    pytest.importorskip("av", reason="needs the video extra")
    from made_up_videos import write_colour_encoder

    return str(write_colour_encoder(tmp_path_factory.mktemp("colours")))
