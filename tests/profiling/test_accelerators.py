"""The real step compiles for TPUs and GPUs. Nothing here runs on either."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
from helpers import ROOT

from caem_jax.config.loading import read_settings
from caem_jax.profiling.topologies import traced_step
from caem_jax.profiling.workload import usual_sizes

pytestmark = pytest.mark.slow
for_both_networks = pytest.mark.parametrize("spec", ["anet_cd", "anet_cd:release"])


@pytest.mark.parametrize(
    ("spec", "gpus"), [("anet_cd", 1), ("anet_cd:release", 1), ("anet_cd:small,aligned", 1), ("anet_cd", 8)]
)
def test_the_step_compiles_for_h100s_with_default_flags(spec, gpus):
    if not os.environ.get("CAEM_TEST_CUDA"):
        pytest.skip("CAEM_TEST_CUDA does not name a folder with JAX's CUDA plugin")
    paths = os.pathsep.join([str(ROOT), os.environ["CAEM_TEST_CUDA"], os.environ["PYTHONPATH"]])
    environment = os.environ | {"PYTHONPATH": paths, "XLA_FLAGS": "", "JAX_COMPILATION_CACHE_DIR": ""}
    command = [
        sys.executable,
        "-m",
        "caem_jax.main",
        "benchmark",
        f"--config={spec}",
        f"--topology=h100:{gpus}",
        "--json",
    ]
    result = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert result["chips"] == gpus and result["host_transfers"] == 0 and 0 < result["memory_per_chip_gb"] < 60
    assert result["unbounded_loops"] == 0 and result["kernels"] > 100 and result["megabytes_written"] > 10
    if gpus > 1:
        assert result["collectives"]["all-reduce"]["megabytes"] > 10  # the gradients


def test_without_the_cuda_plugin_it_says_what_to_install(caem):
    if importlib.util.find_spec("jax_plugins"):
        pytest.skip("A plugin is installed.")
    assert "pip install jax-cuda13-plugin" in caem("benchmark", "--config=demo", "--topology=h100:1", status=2).err
    assert "as in h100:8" in caem("benchmark", "--config=demo", "--topology=h100", status=2).err


@for_both_networks
def test_the_step_compiles_for_eight_tpu_chips(spec):
    if importlib.util.find_spec("libtpu") is None:
        pytest.skip("needs the tpu extra")
    command = [sys.executable, "-m", "caem_jax.main", "benchmark", f"--config={spec}", "--topology=v5e:2x4", "--json"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert result["chips"] == 8 and result["host_transfers"] == 0 and 0 < result["memory_per_chip_gb"] < 16
    assert result["collectives"]["all-reduce"]["megabytes"] > 10  # the gradients
    assert result["collectives"].get("all-gather", {"megabytes": 0})["megabytes"] < 5  # never the map


@for_both_networks
@pytest.mark.parametrize(("platform", "seeds"), [("cuda", 8), ("tpu", 1)])
def test_the_step_lowers(spec, platform, seeds):
    config = read_settings(spec)
    traced = traced_step(config, usual_sizes(config), seeds=seeds, platform=platform)
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "tensor<4953784x500xf32>" in program  # the running sums of 10,984 videos of 450 rows
    assert "callback" not in program and "xf64>" not in program
    assert any(
        "dot_general" in line and "HIGHEST" in line and "33x500xf32" in line for line in program.splitlines()
    )  # pooling
