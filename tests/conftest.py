import importlib.metadata
import os

# Before JAX loads: stay on the CPU, and ask no cloud service anything.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true", JAX_NUMPY_RANK_PROMOTION="raise")
# Tests spend their time compiling tiny programs, and these flags cut that to a quarter. XLA aborts at a flag that it
# does not know, so the second is given only to the release that CI pins.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0"
    + (" --xla_cpu_use_fusion_emitters=false" if importlib.metadata.version("jaxlib").startswith("0.10.") else ""),
)

import pathlib

import hypothesis
import jaxtyping
import pytest

# Every annotation of the packages that handle arrays is checked on each call, shapes included.
CHECKED = ["batch", "metrics", "spans", "encoders", "inference", "models"]
CHECKED += ["data.batches", "data.excerpts", "data.feeds", "data.footage", "data.pooling", "data.tca"]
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
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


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


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, private_folders):
    """A finished run on made-up data. Tests must not change it."""
    folder = tmp_path_factory.mktemp("tiny") / "run"
    assert main(["--config=demo", *flags(TINY), f"--workdir={folder}"]) == 0
    return folder


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("CAEM_TEST_DATA"):
        pytest.skip("CAEM_TEST_DATA does not name a folder of real data")
    return pathlib.Path(os.environ["CAEM_TEST_DATA"])
