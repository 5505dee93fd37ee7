"""The `train` command."""

import os
import re
from typing import TYPE_CHECKING

from ml_collections import ConfigDict

from caem_jax.commands import process
from caem_jax.commands.arguments import Arguments, Parser, parse_seeds
from caem_jax.data import sources
from caem_jax.data.benchmarks import Demo
from caem_jax.errors import CaemError, Diverged
from caem_jax.report.kind import REPORT
from caem_jax.report.summary import run_summary, seeds_summary
from caem_jax.storage.seeds_folder import SeedsFolder

if TYPE_CHECKING:
    from caem_jax.training.job import Hooks


def define(parser: Parser) -> None:
    parser.config()
    parser.text("workdir", "The run folder. The default is runs/NAME, after the config.")
    parser.text(
        "seeds",
        "Train these seeds together, as in 0,1,2, into WORKDIR/seed_0 and so on. For one run, use --config.seed.",
    )
    parser.overwrite()
    process.define_cluster(parser)


def run(args: Arguments) -> None:
    config = args.config()
    seeds = None if args.flags.seeds is None else parse_seeds(args.flags.seeds)
    if seeds and "seed" in args.overrides:
        raise CaemError("--seeds and --config.seed both choose the seed. Give one of them.")
    sources.feature_paths(config)  # Missing features are reported before anything slow.
    workdir = args.flags.workdir or os.path.join("runs", re.sub(r"\W+", "-", config.name))
    if seeds:
        SeedsFolder(workdir).run_folders(seeds)  # So are repeated seeds and a taken folder.
    elif isinstance(sources.benchmark_of(config), Demo):
        args.claim(os.path.join(workdir, "report"), REPORT)
    prints = process.start_jax(args, trains=True)
    from caem_jax.training.job import Hooks

    hooks = Hooks(overwrite=args.flags.overwrite)
    if seeds:
        _train_seeds(config, seeds, workdir, hooks, prints)
    else:
        _train_one(config, workdir, hooks, prints)


def _train_one(config: ConfigDict, workdir: str, hooks: "Hooks", prints: bool) -> None:
    from caem_jax.training.run import train_and_evaluate

    metrics = train_and_evaluate(config, workdir, hooks)
    if not prints:
        return
    print(run_summary(metrics))
    print(f"\nRun folder: {workdir}")
    if isinstance(sources.benchmark_of(config), Demo):
        from caem_jax.commands import demo

        demo.finish(config, workdir)


def _train_seeds(config: ConfigDict, seeds: list[int], workdir: str, hooks: "Hooks", prints: bool) -> None:
    from caem_jax.training.run import train_seeds

    outcomes = train_seeds(config, seeds, workdir, hooks)
    finished = [outcome for outcome in outcomes.values() if not isinstance(outcome, Diverged)]
    if prints and finished:
        print(seeds_summary(finished))
        print("\nRun folders: " + ", ".join(os.path.join(workdir, f"seed_{run['seed']}") for run in finished))
    if failures := [str(outcome) for outcome in outcomes.values() if isinstance(outcome, Diverged)]:
        raise Diverged("\n".join(failures))
