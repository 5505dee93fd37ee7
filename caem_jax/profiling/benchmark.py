"""Measures step time, throughput, compile time and memory on this hardware."""

import functools
import itertools
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from caem_jax import devices
from caem_jax.config.loading import read_settings
from caem_jax.config.settings import Settings
from caem_jax.data.batches import STEPS_PER_PLAN, TrainBatches
from caem_jax.data.feeds import Feed
from caem_jax.devices import matmul_precision
from caem_jax.inference.ranking import best_in_windows
from caem_jax.inference.windows import ANY_SPAN
from caem_jax.profiling.topologies import compile_for
from caem_jax.profiling.workload import made_up_group, product_flops, usual_sizes
from caem_jax.storage.run_folder import RunFolder, seed_folder
from caem_jax.training.data import choose_feed
from caem_jax.training.logs import LogRow, Tally
from caem_jax.training.loop import fit
from caem_jax.training.seed import SeedRun
from caem_jax.training.step import SeedGroup, TrainState, placement_of

MATMUL_SIZE = 2048
LARGEST_MATMUL = 16384
SHORTEST_MATMUL_SECONDS = 0.01  # Below that, starting the product would be timed too.
LOOP_SECONDS = 2


def median_seconds(work: Callable[[], Any], repeats: int) -> float:
    """After one call to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def time_product(dtype: str = "float32", precision: str = "default") -> tuple[int, float]:
    """The side of a square product that is large enough to keep one device busy, and its GFLOP/s."""
    size = MATMUL_SIZE
    while True:
        matrix = jax.random.normal(jax.random.key(0), (size, size), jnp.dtype(dtype))
        with matmul_precision(precision):
            seconds = median_seconds(functools.partial(jax.jit(jnp.matmul), matrix, matrix), 15)
        if seconds >= SHORTEST_MATMUL_SECONDS or size == LARGEST_MATMUL:
            return size, 2 * size**3 / seconds / 1e9
        size *= 2


def peak_memory_gb() -> float:
    if jax.default_backend() != "cpu":
        return max(device.memory_stats()["peak_bytes_in_use"] for device in jax.local_devices()) / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def _feed_seconds(feed: Feed) -> float:
    """The processor time, over all threads, of planning, building and sending one step's input."""
    steps = 16 * feed.steps_at_once

    def round_(number: int) -> float:
        start = time.process_time()
        for step_input in feed.steps(number * steps, (number + 1) * steps):
            jax.block_until_ready(step_input)
        return (time.process_time() - start) / steps

    return statistics.median([round_(number) for number in range(6)][1:])  # The first fills the caches.


def _time_steps(group: SeedGroup, feed: Feed, repeats: int) -> tuple[float, float, float]:
    """The seconds of compiling, of a step on an input that is already there, and of a call that computes nothing."""
    trainer = group.trainer
    step_input = feed.send(0)[0]
    store = feed.store
    blank = devices.put(Tally.from_record(trainer.metric_names, {}), trainer.placement.replicated)
    progress = group.stack([(trainer.init(seed), blank) for seed in range(group.size)])
    start = time.perf_counter()
    group.compiled(step_input, store)
    compile_seconds = time.perf_counter() - start

    def timed(step: Callable[..., Any], repeats: int) -> float:
        def once() -> Any:
            nonlocal progress
            progress = step(progress, step_input, store)
            return progress[1]

        return median_seconds(once, repeats)

    empty = jax.jit(lambda progress, *_: progress, donate_argnums=0, keep_unused=True)
    return compile_seconds, timed(group.step, repeats), timed(empty, 100)


def _time_inference(settings: Settings, group: SeedGroup, batches: TrainBatches, repeats: int) -> tuple[float, float]:
    """The seconds and the FLOPs of ranking one batch's moments."""
    trainer = group.trainer
    placement = group.trainer.placement
    batch = batches.batch(0, placement.share)
    inputs = devices.put((jax.tree.map(lambda views: views[0], batch.video), batch.text), placement.along(0))
    variables = {"params": trainer.gather(trainer.init(0).params)}

    @functools.partial(jax.jit, out_shardings=placement.replicated)
    def rank(*arguments: Any) -> Any:
        branches: Any = trainer.model.apply(*arguments, method="propose")
        return best_in_windows(
            settings.ranking, branches, settings.ranking.weight, jnp.array([ANY_SPAN] * branches.scores.shape[1])
        )

    seconds = median_seconds(lambda: jax.device_get(rank(variables, *inputs)), repeats)
    return seconds, product_flops(rank.trace(variables, *inputs))


class _UnpausedSeed(SeedRun):
    def pause(self, step: int, state: TrainState, is_save_due: bool) -> None:
        """It neither validates nor saves."""


def _loop_seconds(settings: Settings, group: SeedGroup, feed: Feed, steps: int) -> float:
    """The time for each step of the loop that `train` runs, logs included, after its first step."""
    settings = settings.changed({"train.epochs": 1, "train.max_steps": 0, "train.keep_initial": False})
    logged_at = {}

    def note_time(row: LogRow) -> None:
        logged_at[row.step] = time.perf_counter()

    with tempfile.TemporaryDirectory() as folder:
        runs = [RunFolder(seed_folder(folder, seed)) for seed in range(group.size)]
        seeds = [
            _UnpausedSeed(settings.changed({"seed": seed}), run, group.trainer, steps + 1, dict, callbacks=[note_time])
            for seed, run in enumerate(runs)
        ]
        fit(group, feed, seeds, with_bar=False)
    if failure := seeds[0].failure:
        raise failure
    return (logged_at[steps + 1] - logged_at[1]) / steps


def benchmark(
    config: ConfigDict | str,
    *,
    feature_width: int | None = None,
    words: int | None = None,
    rows: int | None = None,
    repeats: int = 5,
    seeds: Sequence[int] = (0,),
    topology: str | None = None,
) -> dict[str, Any]:
    """Measures a config's speed and memory on made-up inputs, as `caem benchmark --json` does.

    Args:
        config: What `load_config` returns, or a name that it takes.
        feature_width: The made-up features' width. This, `words` and `rows` default to the benchmark's usual sizes.
        words: Words in each made-up query.
        rows: Feature rows in each made-up video.
        repeats: Timed steps, of which the median is given.
        seeds: The seeds that train together. Only their number matters.
        topology: Only compiles, for absent hardware such as "h100:8" or the TPU "v5e:2x4", and counts the work.

    Example:
        print(caem_jax.benchmark("charades_cd:small")["train_examples_per_second"])
    """
    settings = read_settings(config)
    given = {"feature_width": feature_width, "words": words, "rows": rows}
    inputs = {name: given.get(name) or usual for name, usual in usual_sizes(settings).items()}
    if topology:
        return compile_for(settings, inputs, topology, len(seeds))
    return run_benchmark(settings, inputs, repeats, len(seeds))


def run_benchmark(settings: Settings, inputs: dict[str, int], repeats: int, seeds: int = 1) -> dict[str, Any]:
    """Rates count the examples of all seeds. Those of the host are for this process's share of them."""
    placement = placement_of(settings)
    sizes, group, batches = made_up_group(settings, inputs, placement, seeds)
    feed = choose_feed(group, batches, dict.fromkeys(batches[0].videos, inputs["rows"]), val_bytes=0)
    examples = seeds * placement.batch_size
    own_rows = placement.share.stop - placement.share.start
    firsts = itertools.count(step=STEPS_PER_PLAN)

    def build_on_host() -> None:
        first = next(firsts)
        for step in range(first, first + STEPS_PER_PLAN):
            batches[0].batch(step, placement.share)

    pipeline_seconds = median_seconds(build_on_host, 3) / STEPS_PER_PLAN
    feed_seconds = _feed_seconds(feed)

    compile_seconds, train_seconds, call_seconds = _time_steps(group, feed, repeats)
    inference_seconds, inference_flops = _time_inference(settings, group, batches[0], repeats)
    peak = peak_memory_gb()
    # Every process must take the same number of steps, so with several the clock has no say.
    loop_steps = max(repeats, round(LOOP_SECONDS / train_seconds) if jax.process_count() == 1 else 100)
    loop_seconds = _loop_seconds(settings, group, feed, loop_steps)
    model = group.trainer.model
    size, gflops = time_product(model.dtype, model.backbone.precision)
    return {
        "config": settings.name,
        "devices": devices.describe_devices(),
        "dtype": model.dtype,
        "products": group.trainer.precision["products"],
        "placement": feed.name,
        "seeds": seeds,
        "batch_size": placement.batch_size,
        **inputs,
        "word_classes": sizes.word_classes,
        "parameters": group.trainer.parameter_count,
        "train_step_seconds": train_seconds,
        "train_examples_per_second": examples / train_seconds,
        "loop_examples_per_second": examples / loop_seconds,
        "train_step_gflop": product_flops(group.trace(feed)) / 1e9,
        "inference_step_seconds": inference_seconds,
        "inference_step_gflop": inference_flops / 1e9,
        "compile_seconds": compile_seconds,
        "peak_memory_gb": peak,
        "host_examples_per_second": seeds * own_rows / feed_seconds,
        "empty_call_seconds": call_seconds,
        "host_bytes_per_step": sum(x.nbytes for x in jax.tree.leaves(feed.make(range(1), placement.share))),
        "pipeline_examples_per_second": own_rows / pipeline_seconds,
        "matmul_size": size,
        "matmul_gflops": gflops,
    }
