"""The `report` command."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from caem_jax import files
from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.commands.score import define_reading, listed_paths, reading_options
from caem_jax.errors import CaemError

logger = logging.getLogger(__name__)


def define(parser: Parser) -> None:
    parser.positional("PATH... (runs, folders of runs, or files of predictions)")
    parser.text("output", "The folder to write.", "report")
    parser.text("baseline", "The run, file or row that the others are paired with. The default is the fullest method.")
    parser.texts("row", "A row, as NAME=PATH[,PATH...]: one method's runs or files. Rows keep the order given.")
    parser.text("columns", "The metrics to show, as in R1@0.5,R1@0.7,mIoU.", "")
    parser.text("splits", "The splits to show, as in test_iid,test_ood.", "")
    parser.texts(
        "annotations", "The truth for files of predictions: a split's file, or a folder. The default is the runs'."
    )
    define_reading(parser)
    parser.overwrite()


def _named_rows(values: Sequence[str]) -> dict[str, list[files.Path]]:
    rows: dict[str, list[files.Path]] = {}
    for value in values:
        # Both a name such as "λ=0.5" and a sweep's folders may hold "=", so the paths must exist.
        cuts = [
            (value[: mark.start()].strip(), files.path_list(value[mark.end() :])) for mark in re.finditer("=", value)
        ]
        if not (found := [(name, paths) for name, paths in cuts if name and paths and all(p.exists() for p in paths)]):
            raise CaemError(
                f"--row={value} names no run or file that exists. Write --row=NAME=PATH, and check the path."
            )
        rows.setdefault(found[0][0], []).extend(found[0][1])
    return rows


def run(args: Arguments) -> None:
    flags = args.flags
    report_and_print(
        args.positional,
        flags.output,
        flags.baseline,
        rows=_named_rows(flags.row or ()),
        columns=[name for name in re.split(",(?!IoU=)", flags.columns) if name],
        splits=[name.strip() for name in flags.splits.split(",") if name],
        annotations=listed_paths(flags.annotations),
        overwrite=flags.overwrite,
        **reading_options(args),
    )


def report_and_print(runs: Sequence[files.PathLike], output: str, baseline: str | None = None, **options: Any) -> None:
    from caem_jax.report.page import write_report

    tables, warnings = write_report(runs, output, baseline, **options)
    for warning in warnings:
        logger.warning("%s", warning)
    print("\n".join(table.markdown() for table in tables))
    print(f"Report: {output}/index.html")
