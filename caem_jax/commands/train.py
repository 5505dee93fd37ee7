"""The `train` command."""

import os
import re

from caem_jax.commands import process
from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.data import sources
from caem_jax.report.summary import run_summary


def define(parser: Parser) -> None:
    parser.config()
    parser.text("workdir", "The run folder. The default is runs/NAME, after the config.")
    process.define_cluster(parser)


def run(args: Arguments) -> None:
    config = args.config()
    sources.feature_paths(config)  # Missing features are reported before anything slow.
    prints = process.start_jax(args)
    from caem_jax.training.run import train_and_evaluate

    workdir = args.flags.workdir or os.path.join("runs", re.sub(r"\W+", "-", config.name))
    metrics = train_and_evaluate(config, workdir)
    if not prints:
        return
    print(run_summary(metrics))
    print(f"\nRun folder: {workdir}")
    if config.data.benchmark == "demo":
        from caem_jax.commands import demo

        demo.finish(config, workdir)
