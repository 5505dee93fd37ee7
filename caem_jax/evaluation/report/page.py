"""Writes a report: one self-contained HTML page, and each table and figure as files of its own."""

import base64
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence

from caem_jax import files, metrics
from caem_jax.errors import CaemError
from caem_jax.evaluation.report import canvas, comparisons, plots
from caem_jax.evaluation.report.rows import holds, load_rows, load_truth
from caem_jax.evaluation.report.runs import UNREADABLE, Group, Method, parts_off
from caem_jax.evaluation.report.tables import TEMPLATES, Table, as_printed, latex
from caem_jax.evaluation.scoring import Paths, path_list, require_one_task
from caem_jax.readers.annotations import Annotations, read_absent, read_annotations
from caem_jax.storage.outputs import REPORT, claim, replace_report

Drawing = tuple[str, str, canvas.Figure | None]  # a name, a caption, and the figure if there is anything to draw


@dataclasses.dataclass
class _Section:
    benchmark: str
    tables: list[Table]
    pictures: list[tuple[str, str]]  # a caption, and a PNG in base64


def write_report(
    paths: Paths,
    output: files.PathLike,
    baseline: files.PathLike | None = None,
    *,
    rows: Mapping[str, Paths] | None = None,
    columns: Sequence[str] = (),
    splits: Sequence[str] = (),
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
        annotations: The true moments for files of predictions: a file for each split, or their folder. The default
            is what the runs kept.
        train: The training annotations, for the blind baselines and the bias audit of those files.
        durations: Tables of videos' durations, for annotations that have none.
        fields: Where each value lies in the annotations, as in "video=vid_name,start=ts[0],end=ts[1]".
        unit: The unit of the annotations' times: "seconds", "ms", "percent", "fraction" or "frames:RATE".
        prediction_fields: As `fields`, for the files of predictions.
        prediction_unit: As `unit`, for the files of predictions.
        encoding: The encoding of the files that are not UTF, such as "windows-1250". The default is a guess.
        ious: The thresholds of R@k. This and the next rules default to those of the first run, or else of the
            benchmark that the annotations' folder is named after, or else of `score`.
        ranks: The ranks k.
        inclusive: Whether an IoU equal to the threshold is a hit.
        absent: Files of queries that are not in their video. Each counts with the split that holds its video.
        reject_below: The `presence` below which a query counts as rejected.
        corpus: Whether the files' systems chose among all videos, so that a hit must also be in the right one.
        overwrite: Whether to write where an index.html, tables/ or figures/ is not a report's.

    Returns:
        The tables, and the warnings, such as those about runs that were left out.

    Example:
        caem_jax.write_report(["runs/demo"], "report")
    """

    def read(path: files.Path) -> Annotations:
        return read_annotations(path, duration_files=path_list(durations), fields=fields, unit=unit, encoding=encoding)

    require_one_task(absent, corpus)
    named = {name: path_list(row) for name, row in (rows or {}).items()}
    chosen = [files.absolute(baseline)] if baseline and baseline not in named else []
    if not (named or path_list(paths)):
        raise CaemError("report needs run folders or files of predictions, as in `caem report runs/sweep`.")
    inputs = [*path_list(paths), *chosen, *path_list(annotations), *path_list(durations), *path_list(train or ())]
    inputs += path_list(absent)
    folder = claim(output, REPORT, inputs + [path for row in named.values() for path in row], overwrite)
    truth_for = functools.partial(
        load_truth, annotations=path_list(annotations), train=files.absolute(train) if train else None, read=read
    )
    reading = {"fields": prediction_fields, "unit": prediction_unit, "encoding": encoding}
    asked = {"ious": ious, "ranks": ranks, "inclusive": inclusive, "reject_below": reject_below, "corpus": corpus}
    apart = read_absent(path_list(absent), encoding)
    methods, warnings = load_rows(named, path_list(paths) + chosen, truth_for, reading, asked, apart)
    if apart and not comparisons.task_columns(methods, "rejection"):
        raise CaemError("No query of --absent is on a video of these splits. Give the absent queries of this data.")
    holders = [m for m in methods if (holds(m, chosen[0]) if chosen else m.label == baseline)]
    if chosen and len(holders) != 1:
        raise CaemError(
            f"{chosen[0]} holds {len(holders)} finished methods. Give one run, or one method's seeds, as --baseline."
        )
    columns = comparisons.chosen_columns(columns, methods)
    known = comparisons.splits_of(methods)
    if unknown := [split for split in splits if split not in known]:
        raise CaemError(f"No row has the split {unknown[0]!r}. Choose --splits among {', '.join(known)}.")

    sections = []
    contents = {}
    for benchmark in dict.fromkeys(m.benchmark for m in methods if comparisons.splits_of([m], splits)):
        own = [method for method in methods if method.benchmark == benchmark]
        reference = next((method for method in holders if method.benchmark == benchmark), min(own, key=_fullness))
        section = _Section(benchmark, list(_tables(own, reference, columns, splits)), [])
        sections.append(section)
        for table in section.tables:
            for suffix, text in {"md": table.markdown(), "csv": table.csv(), "tex": table.latex()}.items():
                contents[f"tables/{_file_name(table.name)}.{suffix}"] = text.encode(errors="replace")
        with canvas.paper_style():
            for name, caption, figure in _drawings(own, reference, list(named), splits, warnings):
                if figure is not None:
                    pictures = _render(figure, own)
                    stem = _file_name(f"{benchmark}_{name}")
                    contents |= {f"figures/{stem}.{kind}": picture for kind, picture in pictures.items()}
                    contents[f"figures/{stem}.tex"] = _figure_latex(stem, caption).encode(errors="replace")
                    section.pictures.append((caption, base64.b64encode(pictures["png"]).decode()))
    page = TEMPLATES.get_template("page.html").render(sections=sections, warnings=warnings)
    replace_report(folder, contents | {"index.html": page.encode(errors="replace")})
    return [table for section in sections for table in section.tables], warnings


def _file_name(name: str) -> str:
    return re.sub(r"\W", "_", name)[:200]


def _figure_latex(stem: str, caption: str) -> str:
    lines = [
        r"% Needs \usepackage{graphicx}",
        r"\begin{figure}",
        r"\centering",
        rf"\includegraphics[width=\linewidth,height=0.85\textheight,keepaspectratio]{{figures/{stem}.pdf}}",
        rf"\caption{{{latex(caption)}.}}",
        rf"\label{{fig:{re.sub('[^A-Za-z0-9]', '-', stem)}}}",
        r"\end{figure}",
    ]
    return "\n".join(lines) + "\n"


def _fullness(method: Method) -> tuple[float, ...]:
    """Least for the run that is nearest to the paper's method."""
    if not isinstance(method, Group):
        return (float("inf"),)
    settings = method.settings
    return (
        len(parts_off(settings)),
        settings.model.backbone.name != "matcher",
        abs(settings.batches.tca_probability - 0.5),
    )


def _tables(methods: list[Method], reference: Method, columns: Sequence[str], splits: Sequence[str]) -> Iterator[Table]:
    benchmark = reference.benchmark
    differences = comparisons.Differences(methods, reference, splits)

    def shown(usual: Sequence[str]) -> Sequence[str]:
        return columns or comparisons.usual_columns(methods, usual)

    yield comparisons.score_table(benchmark, methods, shown(comparisons.COLUMNS), splits, differences)
    yield comparisons.compact_table(benchmark, methods, shown(comparisons.COMPACT), splits, differences)
    yield comparisons.interval_table(benchmark, methods, shown(comparisons.COMPACT), splits)
    if len(methods) > 1:
        yield comparisons.paired_table(benchmark, methods, differences, shown(comparisons.PAIRED))
    for task in comparisons.TASKS:
        able = [method for method in methods if comparisons.task_columns([method], task)]
        if own := comparisons.task_columns(able, task):
            yield comparisons.compact_table(benchmark, able, own, splits, differences, task)
            yield comparisons.interval_table(benchmark, able, own, splits, task)
    audit = comparisons.audit_table(benchmark, methods, splits)
    if audit.rows and not reference.rules.corpus:  # Blind baselines are told the video.
        yield audit
    if swept := [group for group in _runs_from(reference, methods) if group.lambda_splits]:
        yield comparisons.lambda_table(benchmark, swept[0])


def _runs_from(reference: Method, methods: list[Method]) -> list[Group]:
    """The rows that are runs, with the reference first."""
    return [row for row in sorted(methods, key=lambda row: row is not reference) if isinstance(row, Group)]


def _drawings(
    methods: list[Method], reference: Method, named: list[str], splits: Sequence[str], warnings: list[str]
) -> Iterator[Drawing]:
    stems = [re.sub(r"\W+", "_", method.label).strip("_")[:100].lower() for method in methods]
    for number, (method, stem) in enumerate(zip(methods, stems, strict=True), 1):
        if method is reference or method.label in named or not isinstance(method, Group):
            yield (
                f"densities_{stem}" + f"_{number}" * (stems.count(stem) > 1),
                f"Starts and ends of the true moments and of those from {method.label}, as shares of the video",
                plots.densities(method, splits),
            )
    yield "by_position", "Scores by the true moment's position and length", plots.scores_by_position(methods, splits)
    if groups := [method for method in methods if isinstance(method, Group)]:
        bars = ", with the standard deviation over seeds" * any(len(group.runs) > 1 for group in groups)
        yield "phi", f"Scores by the chance φ of a counterfactual{bars}", plots.phi_curves(groups)
        yield "lambda", f"Scores by the weight λ of the counterfactual branch{bars}", plots.lambda_curves(groups)
        yield "learning", f"Learning curves{bars}", plots.learning_curves(groups)
    for group in _runs_from(reference, methods):
        try:
            yield from list(_examples(group, splits))
            break
        except UNREADABLE as error:
            path = group.runs[0].folder.examples_file
            warnings.append(f"{path} cannot be read ({error}), so its examples are not drawn.")


def _examples(group: Group, splits: Sequence[str]) -> Iterator[Drawing]:
    examples = group.runs[0].examples()
    for split in examples["queries"]:
        if split in splits or not splits:
            caption = f"The best and worst queries of {group.label} on {as_printed(split)}"
            caption += ", each above the scores of its proposals with the true moments marked"
            figure = plots.query_cases(examples, split)
            figure.supxlabel(canvas.literal(f"predicted by {group.label}"), fontsize="medium")
            yield f"cases_{split}", caption, figure
    caption = "The main feature components of a training video before and after TCA, with the label boxed"
    yield "tca", caption, plots.tca_pictures(examples)


def _render(figure: canvas.Figure, methods: list[Method]) -> dict[str, bytes]:
    if any(method.is_made_up for method in methods):  # A figure travels without its page.
        figure.suptitle("Made-up data", fontsize=6.5, color="0.35")
    return {kind: canvas.render(figure, kind) for kind in ("png", "pdf")}
