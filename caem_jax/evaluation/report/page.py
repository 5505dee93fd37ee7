"""Writes a report: one self-contained HTML page, and each table and figure as files of its own."""

import base64
import re
from collections.abc import Mapping, Sequence

import jinja2

from caem_jax import files, metrics
from caem_jax.errors import CaemError, argument, some_of
from caem_jax.evaluation.report import canvas, plots
from caem_jax.evaluation.report.comparison import Comparison, chosen_columns, splits_of
from caem_jax.evaluation.report.methods import Method
from caem_jax.evaluation.report.paper_tables import lambda_table, paper_tables
from caem_jax.evaluation.report.score_tables import score_tables, task_columns
from caem_jax.evaluation.report.sources import Scoring, load_methods
from caem_jax.evaluation.scored_file import FileFormats
from caem_jax.evaluation.scoring import Paths, absolute_paths, require_one_task
from caem_jax.evaluation.tables import BLOCKS, BestEstimate, Table, column_groups, latex, with_notes_once
from caem_jax.readers.annotations import read_absent
from caem_jax.storage.outputs import REPORT, claim, replace_report

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("caem_jax.evaluation.report"),
    autoescape=True,
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.tests["best"] = lambda cell: isinstance(cell, BestEstimate)
_TEMPLATES.globals.update(BLOCKS=BLOCKS, column_groups=column_groups)


def write_report(
    paths: Paths,
    output: files.PathLike,
    baseline: files.PathLike | None = None,
    *,
    rows: Mapping[str, Paths] | None = None,
    columns: Sequence[str] = (),
    splits: Sequence[str] = (),
    query: Sequence[str | int] | str | int = (),
    annotations: Paths = (),
    train: files.PathLike | None = None,
    durations: Paths = (),
    fields: str = "",
    unit: str = "",
    prediction_fields: str = "",
    prediction_unit: str = "",
    encoding: str = "",
    ious: metrics.Numbers | None = None,
    ranks: metrics.Numbers | None = None,
    inclusive: bool | None = None,
    absent: Paths = (),
    reject_below: float | None = None,
    corpus: bool = False,
    overwrite: bool = False,
) -> tuple[list[Table], list[str]]:
    """Writes index.html, tables/ and figures/, as `caem report` does. An earlier report's files are replaced.

    Args:
        paths: Run folders, folders of runs, or files of predictions. Runs that differ only in their seed are one row.
        output: The folder to write.
        baseline: The row that the others are compared with: its name, or one of its runs or files. The default is
            the fullest method.
        rows: Rows with names of your own, in their order. Each has the runs of one method, or its files of
            predictions, one for each seed and split.
        columns: The metrics to show, such as "R@1,IoU=0.5" or "mIoU".
        splits: The splits to show, in their order.
        query: The ids of the queries that the figure of cases shows, in each split that has them. The default is two
            of each split, at the upper and the lower quartile of the IoU.
        annotations: The true moments for files of predictions: a file for each split, or their folder. The default
            is what the runs kept.
        train: The training annotations, for the blind baselines and the bias audit of files of predictions.
        durations: As for `score`.
        fields: As for `score`.
        unit: As for `score`.
        prediction_fields: As for `score`.
        prediction_unit: As for `score`.
        encoding: As for `score`.
        ious: The thresholds of R@k, as in 0.1,0.3,0.5. This, `ranks`, `inclusive` and `reject_below` default to those
            of the first run, or else of the benchmark that the annotations' folder is named after, or else of `score`.
        ranks: The ranks k of R@k, as in 1,5,10.
        inclusive: As for `score`.
        absent: Files of queries that are not in their video. Each counts with the split that holds its video.
        reject_below: The `presence` below which a query counts as rejected.
        corpus: Whether the files' systems chose among all videos, so that a hit must also be in the right one.
        overwrite: Whether to write where an index.html, tables/ or figures/ is not a report's.

    Returns:
        The tables, and the warnings, such as those about runs that were left out.

    Example:
        caem_jax.write_report(["runs/demo"], "report")
    """
    require_one_task(absent, corpus)
    named = {name: absolute_paths(row) for name, row in (rows or {}).items()}
    if not (named or absolute_paths(paths)):
        raise CaemError("report needs run folders or files of predictions, as in `caem report runs/sweep`.")
    others = absolute_paths(paths) + (absolute_paths(baseline) if baseline and baseline not in named else [])
    formats = FileFormats(absolute_paths(durations), fields, unit, prediction_fields, prediction_unit, encoding)
    inputs = (*named.values(), others, annotations, durations, absent, train or ())
    folder = claim(output, REPORT, [path for given in inputs for path in absolute_paths(given)], overwrite)
    rules = {"ious": ious, "ranks": ranks, "inclusive": inclusive, "reject_below": reject_below, "corpus": corpus}
    absent_queries = tuple(read_absent(absolute_paths(absent), encoding))
    scoring = Scoring(rules, absent_queries, absolute_paths(annotations), train, formats)
    methods, warnings = load_methods(named, others, scoring)
    if scoring.absent and not task_columns(methods, "rejection"):
        raise CaemError(
            f"No query of {argument('absent')} is on a video of these splits. Give the absent queries of this data."
        )
    comparisons = _comparisons(methods, baseline, splits)
    columns = chosen_columns(columns, methods)
    query_ids = _chosen_queries([query] if isinstance(query, str | int) else query, comparisons)

    every_table = []
    sections = []
    contents: dict[str, bytes] = {}
    for comparison in comparisons:
        tables = [*score_tables(comparison, columns), *paper_tables(comparison), *lambda_table(comparison)]
        every_table += tables
        for table in tables:
            for suffix, text in {"md": table.markdown(), "csv": table.csv(), "tex": table.latex()}.items():
                contents[f"tables/{_file_name(table.name)}.{suffix}"] = text.encode(errors="replace")
        pictures = []
        with canvas.paper_style():
            for drawing in plots.drawings(comparison, query_ids, warnings):
                stem = _file_name(f"{comparison.benchmark}_{drawing.name}")
                rendered = _figure_files(drawing, stem, comparison.is_made_up)
                contents |= {f"figures/{stem}.{suffix}": content for suffix, content in rendered.items()}
                pictures.append((drawing, base64.b64encode(rendered["png"]).decode()))
        sections.append((comparison, pictures, *with_notes_once(tables)))
    page = _TEMPLATES.get_template("page.html").render(sections=sections, warnings=warnings)
    replace_report(folder, contents | {"index.html": page.encode(errors="replace")})
    return every_table, warnings


def _comparisons(methods: list[Method], baseline: files.PathLike | None, splits: Sequence[str]) -> list[Comparison]:
    """One for each benchmark that has any of the splits."""
    references = [method for method in methods if method.is_named and method.label == baseline]
    if baseline and not references:
        path = files.absolute(baseline)
        references = [method for method in methods if method.holds(path)]
        if len(references) != 1:
            raise CaemError(
                f"{path} holds {len(references)} finished methods. Give one run, or one method's seeds, as "
                f"{argument('baseline')}."
            )
    known = splits_of(methods)
    if unknown := [split for split in splits if split not in known]:
        raise CaemError(f"No row has the split {unknown[0]!r}. Choose {argument('splits')} among {', '.join(known)}.")
    comparisons = []
    for benchmark in dict.fromkeys(method.benchmark for method in methods if splits_of([method], splits)):
        own = [method for method in methods if method.benchmark == benchmark]
        reference = next((method for method in references if method in own), min(own, key=_distance_from_paper))
        comparisons.append(Comparison(own, reference, splits_of(own, splits)))
    return comparisons


def _distance_from_paper(method: Method) -> tuple[float, ...]:
    if not method.runs:
        return (float("inf"),)
    settings = method.runs[0].settings
    is_other_network = settings.model.backbone.name != "matcher"
    return len(method.runs[0].parts_off), is_other_network, abs(settings.batches.tca_probability - 0.5)


def _chosen_queries(asked: Sequence[str | int], comparisons: Sequence[Comparison]) -> list[str]:
    ids = list(map(str, asked))
    drawn = (plots.case_queries(comparison, split) for comparison in comparisons for split in comparison.splits)
    known = dict.fromkeys(str(query.qid) for _, queries in drawn for query in queries)
    if unknown := [each for each in ids if each not in known]:
        remedy = f"Their ids are {some_of(list(known), 3)}; a run lists them as qid in truth/SPLIT.jsonl."
        raise CaemError(
            f"No query of these splits can be drawn as {unknown[0]!r}. "
            + (remedy if known else "A case needs its video's duration, and an answer within that video.")
        )
    return ids


def _file_name(name: str) -> str:
    return re.sub(r"\W", "_", name)[:200]


def _figure_files(drawing: plots.Drawing, stem: str, is_made_up: bool) -> dict[str, bytes]:
    """By suffix."""
    if is_made_up:  # A figure travels without its page.
        drawing.figure.suptitle("Made-up data", fontsize=6.5, color="0.35")
    lines = [
        r"% Needs \usepackage{graphicx}",
        r"\begin{figure}",
        r"\centering",
        rf"\includegraphics[width=\linewidth,height=0.85\textheight,keepaspectratio]{{figures/{stem}.pdf}}",
        rf"\caption{{{latex(drawing.caption)}.}}",
        rf"\label{{fig:{re.sub('[^A-Za-z0-9]', '-', stem)}}}",
        "\\end{figure}\n",
    ]
    pictures = {kind: canvas.render(drawing.figure, kind) for kind in ("png", "pdf")}
    return pictures | {"tex": "\n".join(lines).encode(errors="replace")}
