"""The real step compiles for a TPU and lowers for CUDA. Nothing here runs on either."""

import importlib.util
import json
import subprocess
import sys

import pytest

from caem_jax.config.loading import load_config
from caem_jax.profiling.topology import traced_step
from caem_jax.profiling.workload import usual_sizes

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("spec", ["anet_cd", "anet_cd:release"])]


def test_the_step_compiles_for_eight_tpu_chips(spec):
    if importlib.util.find_spec("libtpu") is None:
        pytest.skip("needs the tpu extra")
    command = [sys.executable, "-m", "caem_jax.main", "benchmark", f"--config={spec}", "--topology=v5e:2x4", "--json"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert result["chips"] == 8 and result["host_transfers"] == 0 and 0 < result["memory_per_chip_gb"] < 16
    assert result["collectives"]["all-reduce"]["megabytes"] > 10  # the gradients
    assert result["collectives"].get("all-gather", {"megabytes": 0})["megabytes"] < 5  # never the map


@pytest.mark.parametrize(("platform", "seeds"), [("cuda", 1), ("cuda", 8), ("tpu", 1)])
def test_the_step_lowers(spec, platform, seeds):
    config = load_config(spec)
    traced = traced_step(config, usual_sizes(config), seeds=seeds, platform=platform)
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "tensor<4953784x500xf32>" in program  # the running sums of 10,984 videos of 450 rows
    assert "callback" not in program and "xf64>" not in program
    assert any(
        "dot_general" in line and "HIGHEST" in line and "33x500xf32" in line for line in program.splitlines()
    )  # pooling
