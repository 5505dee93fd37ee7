"""Compiles a config's step for H100s that are not here, and prints the compiler's figures: SPEC COUNT."""

import json
import sys

import jax
from jax.experimental import topologies

from caem_jax.config.loading import read_settings
from caem_jax.profiling.workload import compile_for, usual_sizes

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

if __name__ == "__main__":
    spec, count = sys.argv[1:]
    jax.devices()  # This loads the plugin.
    gpus = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=f"1x1x{count}").devices
    config = read_settings(spec)
    print(json.dumps(compile_for(config, usual_sizes(config), gpus, "H100")))
