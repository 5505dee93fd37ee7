"""Made-up inputs of a benchmark's usual sizes: their arithmetic, and their step compiled for absent hardware."""

import collections
import math
import os
import re
import time
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from caem_jax.batch import Sizes
from caem_jax.config.settings import Settings
from caem_jax.data.batches import TrainBatches
from caem_jax.data.feeds import DeviceFeed, HostFeed
from caem_jax.data.pooling import running_sums
from caem_jax.data.vocabulary import Vocabulary
from caem_jax.devices import Placement
from caem_jax.errors import CaemError, import_extra
from caem_jax.readers.annotations import Query
from caem_jax.training.data import make_batches, program_bytes
from caem_jax.training.step import SeedGroup, Trainer, placement_of

VIDEOS = 32
WORD_WIDTH = 300


def usual_sizes(settings: Settings) -> dict[str, int]:
    usual = settings.data.benchmark.usual
    return {name: getattr(usual, name) for name in ("feature_width", "words", "rows", "word_classes")}


def made_up_batches(
    settings: Settings, feature_width: int, words: int, rows: int, word_classes: int
) -> tuple[Sizes, TrainBatches]:
    random = np.random.default_rng(0)
    word_width = feature_width if settings.model.is_aligned else WORD_WIDTH
    sizes = Sizes(feature_width, word_width, settings.model.word_classes or word_classes)
    sums = {
        str(video): running_sums(random.standard_normal((rows, feature_width), np.float32), False)
        for video in range(VIDEOS)
    }
    vocabulary = Vocabulary(
        [f"w{n}" for n in range(500)], random.standard_normal((500, word_width), np.float32), settings.text.max_words
    )
    queries = []
    for index in range(max(1024, settings.batches.batch_size)):
        # A quarter are long events, and half start early enough for the release's rule.
        length = random.uniform(0.5, 0.9) if index % 4 == 0 else random.uniform(0.1, 0.4)
        start = random.uniform(0, 0.1 if index % 2 else 1 - length)
        sentence = " ".join(random.choice(vocabulary.words[:500], words))
        queries.append(Query(index, str(index % VIDEOS), sentence, 1.0, ((start, start + length),)))
    sentences = vocabulary.sentences(query.sentence for query in queries)
    return sizes, make_batches(settings, sizes, queries, sentences, sums.__getitem__, VIDEOS)


def made_up_group(
    settings: Settings, inputs: dict[str, int], placement: Placement, seeds: int
) -> tuple[Sizes, SeedGroup, list[TrainBatches]]:
    sizes, batches = made_up_batches(settings, **inputs)
    by_seed = [batches.with_seed(seed) for seed in range(seeds)]
    trainer = Trainer(settings, sizes, batches.steps_per_epoch, placement)
    return sizes, SeedGroup(trainer, by_seed, settings.train.log_every), by_seed


def product_flops(traced: Any) -> float:
    """For the result of `jitted.trace(...)`, less the work that no output needs."""
    jaxpr = traced.jaxpr.jaxpr
    return _count(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _count(jaxpr: Any) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        params = equation.params
        if name == "dot_general":
            summed = math.prod(equation.invars[0].aval.shape[axis] for axis in params["dimension_numbers"][0][0])
            total += 2 * equation.outvars[0].aval.size * summed
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            total += (
                2 * equation.outvars[0].aval.size * kernel.size / kernel.shape[params["dimension_numbers"].rhs_spec[0]]
            )
        inner = sum(_count(body) for body in core.jaxprs_in_params(params))
        total += inner * (params["length"] if name == "scan" else 1)
    return total


_COLLECTIVE = re.compile(
    r"= (.+?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-start)?\(.*?channel_id=(\d+)"
)
_HOST_CALLS = re.compile(r"\b(infeed|outfeed)\(|is_host_transfer=true|python_\w*callback")


def traced_step(
    settings: Settings, inputs: dict[str, int], chips: Any = None, *, seeds: int = 1, platform: str | None = None
) -> Any:
    """Unless `data.placement` is host, the step reads a store of the benchmark's usual size, which is never made."""
    placement = placement_of(settings, chips, platform)
    _, group, batches = made_up_group(settings, inputs, placement, seeds)
    if settings.batches.placement == "host":
        return group.trace(HostFeed(batches, placement, settings.batches.threads))
    return group.trace(
        DeviceFeed(batches, placement, np.full(settings.data.benchmark.usual.training_videos, inputs["rows"]))
    )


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


def compile_for_tpu(settings: Settings, inputs: dict[str, int], topology: str, seeds: int = 1) -> dict[str, Any]:
    import_extra("libtpu", "tpu", "Compiling for a TPU")
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # Otherwise libtpu asks the cloud where it runs.
    from jax.experimental import topologies

    try:
        chips = topologies.get_topology_desc(topology, "tpu").devices
    except (RuntimeError, ValueError) as error:
        if "lockfile" in str(error) or "already in use" in str(error):
            raise CaemError("Another process is using libtpu, which allows one at a time. Wait for it.") from error
        raise CaemError(f"{topology!r} is no TPU topology ({str(error)[:200]}). Give one such as v5e:2x4.") from error
    return compile_for(settings, inputs, chips, topology, seeds)


def compile_for(
    settings: Settings, inputs: dict[str, int], chips: Any, topology: str, seeds: int = 1
) -> dict[str, Any]:
    start = time.perf_counter()
    traced = traced_step(settings, inputs, chips, seeds=seeds)
    try:
        compiled = traced.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        if settings.batches.placement == "auto":
            return compile_for(settings.changed({"data.placement": "host"}), inputs, chips, topology, seeds)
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
        "host_transfers": len(_HOST_CALLS.findall(hlo)),
    }
