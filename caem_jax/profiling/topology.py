"""Compiles the real training step for accelerators that are not here. Nothing is run."""

import collections
import math
import os
import re
import time
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from caem_jax.config.keys import RunSettings
from caem_jax.config.loading import with_overrides
from caem_jax.errors import CaemError, import_extra
from caem_jax.inputs.assembly import InputSettings
from caem_jax.inputs.feeds import DeviceFeed, HostFeed
from caem_jax.models.build import ModelSettings
from caem_jax.profiling.flops import product_flops
from caem_jax.profiling.workload import made_up_group, usual_videos
from caem_jax.training.residence import program_bytes
from caem_jax.training.step import placement_of

_COLLECTIVE = re.compile(
    r"= (.+?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-start)?\(.*?channel_id=(\d+)"
)
_HOST_CALLS = re.compile(r"\b(infeed|outfeed)\(|is_host_transfer=true|python_\w*callback")


def traced_step(
    config: ConfigDict, inputs: dict[str, int], chips: Any = None, *, seeds: int = 1, platform: str | None = None
) -> Any:
    """Unless `data.placement` is host, the step reads a store of the benchmark's usual size, which is never made."""
    placement, settings = placement_of(config, chips, platform), InputSettings.of(config)
    _, group, batches = made_up_group(config, inputs, placement, seeds)
    if settings.placement == "host":
        return group.trace(HostFeed(batches, placement, settings.threads))
    return group.trace(DeviceFeed(batches, placement, np.full(usual_videos(config), inputs["rows"])))


def count_collectives(hlo: str) -> dict[str, dict[str, float]]:
    """For each kind: how many the program holds, and the size of their results on one chip."""
    found: dict[str, dict[str, float]] = collections.defaultdict(lambda: {"count": 0, "megabytes": 0.0})
    # An asynchronous collective is printed once for each of its phases, under one channel.
    for shapes, kind, is_start, _ in {match[3]: match for match in _COLLECTIVE.findall(hlo)}.values():
        arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shapes)
        sizes = [int(bits or 8) / 8 * math.prod(map(int, filter(None, dims.split(",")))) for bits, dims in arrays]
        found[kind]["count"] += 1
        found[kind]["megabytes"] += (max(sizes) if is_start and kind != "all-reduce" else sum(sizes)) / 1e6
    return dict(found)


def compile_for_tpu(config: ConfigDict, inputs: dict[str, int], topology: str, seeds: int = 1) -> dict[str, Any]:
    import_extra("libtpu", "tpu", "Compiling for a TPU")
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # Otherwise libtpu asks the cloud where it runs.
    from jax.experimental import topologies

    try:
        chips = topologies.get_topology_desc(topology, "tpu").devices
    except (RuntimeError, ValueError) as error:
        if "lockfile" in str(error) or "already in use" in str(error):
            raise CaemError("Another process is using libtpu, which allows one at a time. Wait for it.") from error
        raise CaemError(f"{topology!r} is no TPU topology ({str(error)[:200]}). Give one such as v5e:2x4.") from error
    return compile_for(config, inputs, chips, topology, seeds)


def compile_for(
    config: ConfigDict, inputs: dict[str, int], chips: Any, topology: str, seeds: int = 1
) -> dict[str, Any]:
    start, settings = time.perf_counter(), InputSettings.of(config)
    traced = traced_step(config, inputs, chips, seeds=seeds)
    try:
        compiled = traced.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        if settings.placement == "auto":
            return compile_for(with_overrides(config, {"data.placement": "host"}), inputs, chips, topology, seeds)
        raise CaemError(
            f"The step does not fit on {topology}: {str(error).splitlines()[0][:300]} Lower train.batch_size, "
            "or set train.shard_weights or data.placement=host."
        ) from error
    hlo, flops = compiled.as_text(), product_flops(traced)
    return {
        "config": RunSettings.of(config).name,
        "topology": topology,
        "ran": False,
        "chips": len(chips),
        "dtype": ModelSettings.of(config).dtype,
        "placement": "host" if settings.placement == "host" else "device",
        "seeds": seeds,
        "batch_size": settings.batch_size,
        **inputs,
        "compile_seconds": time.perf_counter() - start,
        "train_step_gflop": flops / 1e9,
        "gflop_per_chip": flops / len(chips) / 1e9,
        "memory_per_chip_gb": program_bytes(compiled) / 1e9,
        "collectives": count_collectives(hlo),
        "host_transfers": len(_HOST_CALLS.findall(hlo)),
    }
