"""The commands `score` and `report`."""

import logging
import re
from collections.abc import Iterable, Sequence

import caem_jax
from caem_jax import files
from caem_jax.commands.arguments import ENCODING, JSON, OVERWRITE, Arguments, command, positive, switch, text, texts
from caem_jax.errors import CaemError
from caem_jax.evaluation.scoring import describe_scores
from caem_jax.evaluation.tables import Table, as_markdown
from caem_jax.readers.units import CHOICES

logger = logging.getLogger(__name__)

RULES = (
    text("ious", "The thresholds of R@k, as in 0.1,0.3,0.5. The default is the run's, or else 0.3,0.5,0.7."),
    text("ranks", "The ranks k of R@k, as in 1,5,10. The default is the run's, or else 1,5."),
    switch("inclusive", "An IoU equal to the threshold is a hit, as on QVHighlights.", None),
    texts("absent", "A file of queries that are not in their video, which adds rejection to the scores."),
    positive(
        "reject_below", "The presence below which a query counts as rejected. The default is the run's, or else 0.5."
    ),
    switch("corpus", "The answer is sought in all videos of the split, and a hit must also be in the right one."),
)
_READING = (
    text("train", "The training annotations, for a bias audit."),
    texts("durations", "A table of videos' durations, if the annotations have none."),
    text("fields", "Where each value lies in the annotations, as in video=vid,query=desc,start=ts[0],end=ts[1].", ""),
    text("unit", f"The unit of the annotations' times: {CHOICES}.", ""),
    text("prediction_fields", "As --fields, for the predictions, as in qid=id,predicted=answer.", ""),
    text("prediction_unit", "As --unit, for the predictions.", ""),
    ENCODING,
)


def paths_in(values: Iterable[str] | None) -> list[files.Path]:
    return [path for value in values or () for path in files.path_list(value)]


@command(
    text("annotations", "The file of one split.", required=True),
    texts("predictions", "A file of predictions. Give two for their paired difference.", required=True),
    texts("against", "A second system's files, one for each seed. --predictions are then the first's seeds."),
    text("split", "The rows to score, if the annotations have a split column.", ""),
    *_READING,
    *RULES,
    switch("clip", "Clip truth and predictions to the video, and drop unusable rows.", True),
    JSON,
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
    text("output", "The folder to write.", "report"),
    text("baseline", "The run, file or row that the others are paired with. The default is the fullest method."),
    texts("row", "A row, as NAME=PATH[,PATH...]: one method's runs or files. Rows keep the order given."),
    text("columns", "The metrics to show, as in R1@0.5,R1@0.7,mIoU.", ""),
    text("splits", "The splits to show, as in test_iid,test_ood.", ""),
    texts("query", "The id of a query for the figure of cases. Repeat it for more."),
    texts("annotations", "The truth for files of predictions: a split's file, or a folder. The default is the runs'."),
    *_READING,
    *RULES,
    OVERWRITE,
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
