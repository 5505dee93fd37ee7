"""Measures step time, throughput, compile time and memory on this hardware."""

import functools
import itertools
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from caem_jax import devices
from caem_jax.batch import Video
from caem_jax.models.counterfactual import fuse
from caem_jax.profiling.flops import product_flops
from caem_jax.profiling.workload import made_up_batches
from caem_jax.spans import rank_moments
from caem_jax.training.step import Trainer

MATMUL_SIZE = 2048


def median_seconds(work: Callable[[], Any], repeats: int) -> float:
    """After one call to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def matmul_gflops() -> float:
    matrix = jax.device_put(np.random.default_rng(0).standard_normal((MATMUL_SIZE, MATMUL_SIZE), np.float32))
    return 2 * MATMUL_SIZE**3 / median_seconds(functools.partial(jax.jit(jnp.matmul), matrix, matrix), 15) / 1e9


def peak_memory_gb() -> float:
    if jax.default_backend() != "cpu":
        return max(device.memory_stats()["peak_bytes_in_use"] for device in jax.local_devices()) / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def run_benchmark(config: ConfigDict, inputs: dict[str, int], repeats: int) -> dict[str, Any]:
    placement = devices.Placement(config.train.batch_size, config.train.shard_weights)
    sizes, batches = made_up_batches(config, **inputs)
    steps = itertools.count()
    pipeline_seconds = median_seconds(lambda: batches.batch(next(steps), placement.share), 30)
    batch = devices.put(batches.batch(0, placement.share), placement.batch)
    trainer = Trainer(config, sizes, batches.steps_per_epoch, placement)
    del batches

    start = time.perf_counter()
    step = trainer.step.lower(trainer.abstract_state, batch).compile()
    compile_seconds = time.perf_counter() - start
    state = trainer.init(config.seed)

    def train() -> Any:
        nonlocal state
        state, _ = step(state, batch)
        return state

    train_seconds = median_seconds(train, repeats)
    propose = jax.jit(functools.partial(trainer.model.apply, method="propose"), out_shardings=placement.replicated)
    arguments = (
        {"params": trainer.gather(state.params)},
        Video(batch.video.tokens[0], batch.video.length[0]),
        batch.text,
    )

    def infer() -> Any:
        spans, scores = map(
            np.asarray, fuse(jax.device_get(propose(*arguments)), config.caf.weight, config.caf.offsets)
        )
        return rank_moments(spans, scores, np.ones(len(spans)), config.eval.nms, 5)

    inference_seconds = median_seconds(infer, repeats)
    return {
        "config": config.name,
        "devices": devices.describe_devices(),
        "dtype": config.model.dtype,
        "batch_size": config.train.batch_size,
        **inputs,
        "word_classes": sizes.word_classes,
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(state.params)),
        "train_step_seconds": train_seconds,
        "train_examples_per_second": config.train.batch_size / train_seconds,
        "train_step_gflop": product_flops(trainer.fresh_step.trace(trainer.abstract_state, batch)) / 1e9,
        "inference_step_seconds": inference_seconds,
        "inference_step_gflop": product_flops(propose.trace(*arguments)) / 1e9,
        "compile_seconds": compile_seconds,
        "peak_memory_gb": peak_memory_gb(),
        "pipeline_examples_per_second": (placement.share.stop - placement.share.start) / pipeline_seconds,
        "matmul_gflops": matmul_gflops(),
    }
