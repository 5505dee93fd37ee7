"""The commands `score` and `report`."""

import logging
import re
from collections.abc import Iterable, Sequence

import caem_jax
from caem_jax import files
from caem_jax.commands.arguments import JSON, OVERWRITE, REQUIRED, Arguments, Change, Flag, command
from caem_jax.errors import CaemError
from caem_jax.evaluation.scoring import describe_scores
from caem_jax.evaluation.tables import Table, as_markdown

logger = logging.getLogger(__name__)


def paths_in(values: Iterable[str] | None) -> list[files.Path]:
    return [path for value in values or () for path in files.path_list(value)]


@command(
    "score",
    Flag(
        "predictions",
        "A file of predictions. Give two for their paired difference. With --against, one for each seed.",
        list,
        REQUIRED,
    ),
    Change("inclusive", default=None),
    JSON,
    without=["paths"],
    positional="[SECOND_PREDICTIONS]",
)
def score(args: Arguments) -> None:
    """Scores anyone's predictions; needs no model."""
    flags = args.flags
    given = args.values(
        "predictions",
        against=paths_in(flags.against),
        absent=paths_in(flags.absent),
        durations=paths_in(flags.durations),
    )
    args.show(caem_jax.score(**given, paths=paths_in([*flags.predictions, *args.positional])), describe_scores)


@command(
    "write_report",
    Change("output", default="report"),
    Flag("row", "A row, as NAME=PATH[,PATH...]: one method's runs or files. Rows keep the order given.", list),
    Flag("columns", "The metrics to show, as in R1@0.5,R1@0.7,mIoU.", default=""),
    Flag("splits", "The splits to show, as in test_iid,test_ood.", default=""),
    OVERWRITE,
    without=["paths", "rows"],
    positional="PATH... (runs, folders of runs, or files of predictions)",
)
def report(args: Arguments) -> None:
    """Writes tables, figures and a web page from run folders."""
    flags = args.flags
    given = args.values(
        "row",
        rows=_named_rows(flags.row or ()),
        columns=[name for name in re.split(",(?!IoU=)", flags.columns) if name],
        splits=[name.strip() for name in flags.splits.split(",") if name],
        query=flags.query or (),
        annotations=paths_in(flags.annotations),
        absent=paths_in(flags.absent),
        durations=paths_in(flags.durations),
    )
    print_report(flags.output, *caem_jax.write_report(args.positional, **given), with_details=True)


def print_report(output: str, tables: Sequence[Table], warnings: Sequence[str], with_details: bool = False) -> None:
    for warning in warnings:
        logger.warning("%s", warning)
    print(as_markdown([table for table in tables if table.is_main or with_details]))
    print(f"Report: {output}/index.html")


def _named_rows(values: Sequence[str]) -> dict[str, list[files.Path]]:
    rows: dict[str, list[files.Path]] = {}
    for value in values:
        # Both a name such as "λ=0.5" and a sweep's folders may hold "=", so the paths must exist.
        cuts = [
            (value[: mark.start()].strip(), files.path_list(value[mark.end() :])) for mark in re.finditer("=", value)
        ]
        found = [(name, paths) for name, paths in cuts if name and paths and all(path.exists() for path in paths)]
        if not found:
            raise CaemError(
                f"--row={value} names no run or file that exists. Write --row=NAME=PATH, and check the path."
            )
        name, paths = found[0]
        rows.setdefault(name, []).extend(paths)
    return rows
