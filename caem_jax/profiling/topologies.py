"""Compiles the training step for GPUs and TPUs that are not here."""

import importlib.metadata
import os
import re
import time
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from caem_jax.config.settings import Settings
from caem_jax.data.feeds import DeviceFeed, HostFeed
from caem_jax.errors import CaemError, import_extra
from caem_jax.profiling.hlo import count_collectives, count_host_calls, count_work
from caem_jax.profiling.workload import made_up_group, product_flops
from caem_jax.training.data import program_bytes
from caem_jax.training.step import placement_of

H100 = """
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 84978434048 memory_bandwidth: 3352320000000
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 12 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


def absent_devices(topology: str) -> list[Any]:
    if not topology.lower().startswith("h100"):
        return _tpu_chips(topology)
    if not (match := re.fullmatch(r"h100:([1-9]\d{0,3})", topology.lower())):
        raise CaemError(f"The topology {topology!r} needs a number of GPUs from 1 to 9999, as in h100:8.")
    jax.devices()  # This loads the plugin.
    try:
        return topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=f"1x1x{match[1]}").devices
    except NotImplementedError as error:
        raise CaemError(
            "Compiling for a GPU needs JAX's CUDA plugin and NVIDIA's assembler, but no GPU. Run: "
            f"pip install jax-cuda13-plugin=={importlib.metadata.version('jaxlib')} 'nvidia-cuda-nvcc==13.0.*'"
        ) from error


def _tpu_chips(topology: str) -> list[Any]:
    import_extra("libtpu", "tpu", "Compiling for a TPU")
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # Otherwise libtpu asks the cloud where it runs.
    try:
        return topologies.get_topology_desc(topology, "tpu").devices
    except (RuntimeError, ValueError) as error:
        if "lockfile" in str(error) or "already in use" in str(error):
            raise CaemError("Another process is using libtpu, which allows one at a time. Wait for it.") from error
        raise CaemError(f"{topology!r} is no TPU topology ({str(error)[:200]}). Give v5e:2x4 or the like.") from error


def traced_step(
    settings: Settings, inputs: dict[str, int], chips: Any = None, *, seeds: int = 1, platform: str | None = None
) -> Any:
    """Unless `data.placement` is host, the step reads a store of the benchmark's usual size, which is never made."""
    placement = placement_of(settings, chips, platform)
    _, group, batches = made_up_group(settings, inputs, placement, seeds)
    if settings.batches.placement == "host":
        return group.trace(HostFeed(batches, placement))
    return group.trace(
        DeviceFeed(batches, placement, np.full(settings.data.benchmark.usual.training_videos, inputs["rows"]))
    )


def compile_for(settings: Settings, inputs: dict[str, int], topology: str, seeds: int = 1) -> dict[str, Any]:
    chips = absent_devices(topology)
    start = time.perf_counter()
    traced = traced_step(settings, inputs, chips, seeds=seeds)
    try:
        compiled = traced.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        if settings.batches.placement == "auto":
            return compile_for(settings.changed({"data.placement": "host"}), inputs, topology, seeds)
        raise CaemError(
            f"The step does not fit on {topology}: {str(error).splitlines()[0][:300]} Lower train.batch_size, "
            "or set train.shard_weights or data.placement=host."
        ) from error
    hlo = compiled.as_text()
    flops = product_flops(traced)
    return {
        "config": settings.name,
        "topology": topology,
        "ran": False,
        "chips": len(chips),
        "dtype": settings.model.dtype,
        "placement": "host" if settings.batches.placement == "host" else "device",
        "seeds": seeds,
        "batch_size": settings.batches.batch_size,
        **inputs,
        "compile_seconds": time.perf_counter() - start,
        "train_step_gflop": flops / 1e9,
        "gflop_per_chip": flops / len(chips) / 1e9,
        "memory_per_chip_gb": program_bytes(compiled) / 1e9,
        "collectives": count_collectives(hlo),
        "host_transfers": count_host_calls(hlo),
        **count_work(hlo)._asdict(),
    }
