"""The `sweep` command."""

import logging

from caem_jax.commands import process
from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.errors import CaemError
from caem_jax.experiments.studies import STUDIES
from caem_jax.experiments.sweep import plan
from caem_jax.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)


def define(parser: Parser) -> None:
    parser.config()
    parser.choice("study", "The study to run.", list(STUDIES), required=True)
    parser.text("seeds", "The seeds, joined by commas.", "0,1,2")
    parser.text("workdir", "The folder for all runs. Studies that share it share their common runs.", "runs/sweep")
    parser.integer("index", "Run only this run of --list, as one task of a Slurm array.", least=0)
    parser.switch("list", "List the runs, and train nothing.")
    process.define_cluster(parser)


def run(args: Arguments) -> None:
    flags = args.flags
    if not all(seed.strip().isdecimal() for seed in flags.seeds.split(",")):
        raise CaemError(f"--seeds must be whole numbers joined by commas, as in 0,1,2, not {flags.seeds!r}.")
    runs = plan(
        flags.config,
        args.overrides,
        flags.study,
        [int(seed) for seed in flags.seeds.split(",")],
        flags.workdir,
    )
    if flags.list:
        for index, planned in enumerate(runs):
            print(f"{index}\t{'finished' if RunFolder(planned.folder).finished else 'to do'}\t{planned.folder}")
        return
    if flags.index is not None and flags.index >= len(runs):
        raise CaemError(f"This sweep has {len(runs)} runs. Give an --index from 0 to {len(runs) - 1}.")
    prints = process.start_jax(args)
    from caem_jax.training.run import train_and_evaluate

    for index, planned in enumerate(runs):
        if flags.index in (None, index):
            logger.info("Run %d of %d: %s", index + 1, len(runs), planned.folder)
            train_and_evaluate(planned.config, planned.folder)
    if prints and flags.index is None:
        from caem_jax.commands.report import report_and_print

        report_and_print(
            [planned.folder for planned in runs],
            f"{flags.workdir}/reports/{runs[-1].folder.parts[-3]}-{flags.study}",
        )
