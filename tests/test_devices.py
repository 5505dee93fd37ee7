import os
import subprocess
import sys

import pytest
from helpers import tiny_config

from caem_jax import devices
from caem_jax.errors import CaemError
from caem_jax.profiling.hlo import count_collectives, count_work


def test_a_batch_that_the_devices_do_not_divide_is_refused():
    import jax

    with pytest.raises(CaemError, match=r"8, which 3 devices.*batch_size=9"):
        devices.Placement(tiny_config().train.batch_size, devices=jax.devices() * 3)


def test_an_idle_gpu_gets_a_warning(write, tmp_path, caplog):
    devices.warn_of_idle_gpu(tmp_path)
    assert not caplog.text
    devices.warn_of_idle_gpu(write("nvidia0", "").parent)
    assert "JAX runs on the CPU" in caplog.text


COMPILE = """
import jax
from caem_jax import devices
devices.configure_jax()
add = jax.jit(lambda x: x + 1).lower(1).compile()
print(add(1), jax.config.jax_persistent_cache_enable_xla_caches)
"""


def test_a_cache_that_cannot_be_written_is_not_fatal_and_is_kept_from_the_gpu_autotuner(write):
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(write("a file", "") / "cache")}
    assert subprocess.check_output([sys.executable, "-c", COMPILE], env=environment, text=True) == "2 none\n"


def test_collectives_are_counted_once_with_their_sizes():
    hlo = """
    %a = (f32[1000,250]{1,0}, bf16[500000]{0}) all-reduce(%x, %y), channel_id=1, to_apply=%add
    %b = f32[2,125000]{1,0} all-gather(%z), channel_id=2
    %c = f32[2,125000]{1,0} all-gather(%z), channel_id=2
    """
    assert count_collectives(hlo) == {
        "all-reduce": {"count": 1, "megabytes": 2},
        "all-gather": {"count": 1, "megabytes": 1},
    }


def test_kernels_are_counted_through_loops_and_not_inside_fusions():
    hlo = """
%fused (p: f32[8]) -> f32[8] {
  ROOT %copy.1 = f32[8]{0} copy(%p)
}
%body (p: (s32[], bf16[500,1000])) -> (s32[], bf16[500,1000]) {
  %gte = bf16[500,1000]{1,0} get-tuple-element(%p), index=1
  ROOT %fusion.2 = bf16[500,1000]{1,0} fusion(%gte), kind=kLoop, calls=%fused
}
ENTRY %main (x: f32[8]) -> f32[8] {
  %call.1 = (f32[1000,1000]{1,0}, s8[500000]{0}) custom-call(%x), custom_call_target="gemm"
  %while.1 = (s32[], bf16[500,1000]{1,0}) while(%t), condition=%c, body=%body, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %while.2 = (s32[], bf16[500,1000]{1,0}) while(%t), condition=%c, body=%body
}
"""  # noqa: E501
    assert count_work(hlo) == pytest.approx((1 + 3 + 1, 4.5 + 3 + 1, 1))
