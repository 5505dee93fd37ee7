"""The `report` command."""

import logging
from collections.abc import Sequence

from caem_jax import files
from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.errors import CaemError

logger = logging.getLogger(__name__)


def define(parser: Parser) -> None:
    parser.positional("FOLDER... (runs, or folders of runs)")
    parser.text("output", "The folder to write.", "report")
    parser.text("baseline", "The run that the others are paired with. The default is the fullest method.")


def run(args: Arguments) -> None:
    if not args.positional:
        raise CaemError("report needs run folders, as in `caem report runs/sweep --output=report`.")
    report_and_print(args.positional, args.flags.output, args.flags.baseline)


def report_and_print(runs: Sequence[files.PathLike], output: str, baseline: str | None = None) -> None:
    from caem_jax.report.page import write_report

    tables, warnings = write_report(runs, output, baseline)
    for warning in warnings:
        logger.warning("%s", warning)
    print("\n".join(table.markdown() for table in tables))
    print(f"Report: {output}/index.html")
