"""The `sweep` command."""

import csv

from caem_jax.commands import process
from caem_jax.commands.arguments import Arguments, Parser, parse_seeds
from caem_jax.data.sources import input_paths
from caem_jax.errors import CaemError
from caem_jax.experiments.folds import cross_validated, describe_folds, with_folds
from caem_jax.experiments.studies import STUDIES, Arm
from caem_jax.experiments.sweep import plan, with_grid
from caem_jax.report.kind import REPORT
from caem_jax.storage.run_folder import RunFolder


def define(parser: Parser) -> None:
    parser.config()
    parser.optional_choice("study", "One of the paper's studies, or of ours.", list(STUDIES))
    parser.texts("grid", "A key and its values, as in train.learning_rate=1e-3,3e-3. Repeat it for more keys.")
    parser.integer("folds", "Cross-validate over the videos of train and val, and score no test split.", least=2)
    parser.text("seeds", "The seeds, joined by commas.", "0,1,2")
    parser.text("workdir", "The folder for all runs. Studies that share it share their common runs.", "runs/sweep")
    parser.integer("index", "Run only this run of --list, as one task of a Slurm array.", least=0)
    parser.switch(
        "together", "Train each setting's seeds together. The default does so on an accelerator, where they fit.", None
    )
    parser.switch("list", "List the runs, and train nothing.")
    parser.overwrite()
    process.define_cluster(parser)


def _parse_grid(axes: list[str]) -> dict[str, list[str]]:
    grid = {}
    for axis in axes:
        name, _, values = axis.removeprefix("config.").partition("=")
        if not values or name in grid:
            raise CaemError(f"--grid takes each key once, with its values, as in tca.probability=0,0.5, not {axis!r}.")
        grid[name] = next(csv.reader([values], skipinitialspace=True))
    return grid


def run(args: Arguments) -> None:
    flags = args.flags
    if not (flags.study or flags.grid or flags.folds):
        raise CaemError("sweep needs --study, --grid or --folds. See `caem sweep --help`.")
    study = with_grid(STUDIES.get(flags.study, [Arm()]), _parse_grid(flags.grid)) if flags.grid else flags.study
    if flags.folds:
        study = with_folds(study if flags.grid else STUDIES.get(flags.study, [Arm()]), flags.folds)
    runs = plan(flags.config, args.overrides, study, parse_seeds(flags.seeds), flags.workdir)
    if flags.list:
        for index, planned in enumerate(runs):
            print(f"{index}\t{'finished' if RunFolder(planned.folder).finished else 'to do'}\t{planned.folder}")
        return
    if flags.index is not None and flags.index >= len(runs):
        raise CaemError(f"This sweep has {len(runs)} runs. Give an --index from 0 to {len(runs) - 1}.")
    report = None
    if flags.index is None and not flags.folds:
        report = f"{flags.workdir}/reports/{runs[-1].folder.parts[-3]}-{flags.study or 'grid'}"
        report = args.claim(report, REPORT, input_paths(runs[0].config))
    prints = process.start_jax(args, trains=True)
    from caem_jax.experiments.running import train_runs
    from caem_jax.training.job import Hooks

    train_runs(runs if flags.index is None else [runs[flags.index]], flags.together, Hooks(overwrite=flags.overwrite))
    if prints and report:
        from caem_jax.commands.report import report_and_print

        report_and_print([planned.folder for planned in runs], report, overwrite=flags.overwrite)
    elif prints and flags.index is None:
        print(describe_folds(cross_validated(runs)))
