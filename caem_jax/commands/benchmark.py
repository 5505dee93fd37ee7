"""The `benchmark` command."""

import os
from typing import Any

from caem_jax.columns import aligned
from caem_jax.commands import process
from caem_jax.commands.arguments import Arguments, Parser, parse_seeds
from caem_jax.config.flat import flatten


def define(parser: Parser) -> None:
    parser.config()
    parser.integer("feature_width", "The made-up features' width. The default is the benchmark's usual one.")
    parser.integer("words", "Words in each made-up query.")
    parser.integer("rows", "Feature rows in each made-up video.")
    parser.integer("repeats", "Timed steps, of which the median is given.", 5)
    parser.text("seeds", "Measure these seeds trained together, as in 0,1,2. Only their number matters.", "0")
    parser.text("topology", "Only compile, for a TPU such as v5e:2x4. It needs the tpu extra, but no TPU.")
    parser.json()
    process.define_cluster(parser)


def run(args: Arguments) -> None:
    flags = args.flags
    if flags.topology:
        os.environ["JAX_PLATFORMS"] = "cpu"  # before the config loads JAX
    config, seeds = args.config(), len(parse_seeds(flags.seeds))
    prints = process.start_jax(args, trains=True)
    from caem_jax.profiling import benchmark, topology, workload

    inputs = {name: getattr(flags, name, None) or usual for name, usual in workload.usual_sizes(config).items()}
    if flags.topology:
        result = topology.compile_for_tpu(config, inputs, flags.topology, seeds)
    else:
        result = benchmark.run_benchmark(config, inputs, flags.repeats, seeds)
    if prints:
        args.show(result, _describe)


def _describe(result: dict[str, Any]) -> str:
    return aligned(
        [
            [name, f"{value:,.{3 if value >= 0.1 else 6}f}" if isinstance(value, float) else str(value)]
            for name, value in flatten(result).items()
        ]
    )
