"""Writes a report: one self-contained HTML page, and each table and figure as files of its own."""

import base64
import html
import re
from collections.abc import Iterator, Sequence

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.report import canvas, cases, comparisons, curves
from caem_jax.report.runs import Group, load_groups, parts_off
from caem_jax.report.tables import Table

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><title>caem-jax report</title><style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; }
body { max-width: 80rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .6rem; text-align: left; white-space: nowrap; border-bottom: 1px solid #ddd; }
img { max-width: 100%; } figure { margin: 2rem 0; } figcaption { font-weight: 600; margin-bottom: .5rem; }
.wide { overflow-x: auto; } .note { color: #555; font-size: 13px; margin: .3rem 0; }
.warning { background: #fff3cd; border-left: 4px solid #e0a800; padding: .5rem .8rem; }
</style></head><body><h1>caem-jax report</h1>"""


def write_report(
    paths: Sequence[files.PathLike], output: files.PathLike, baseline: files.PathLike | None = None
) -> tuple[list[Table], list[str]]:
    """Returns the tables and the warnings. Differences are from the group that holds the run `baseline`."""
    folder, chosen = files.absolute(output), baseline and files.absolute(baseline)
    groups, warnings = load_groups([*paths, *([chosen] if chosen else [])])
    holders = [g for g in groups if chosen and any(run.folder.path.is_relative_to(chosen) for run in g.runs)]
    if chosen and len(holders) != 1:
        raise CaemError(
            f"{chosen} holds {len(holders)} finished methods. Give one run, or one method's seeds, as --baseline."
        )
    page, tables = [_HEAD, *(f'<p class="warning">{html.escape(warning)}</p>' for warning in warnings)], []
    for benchmark in dict.fromkeys(group.config.data.benchmark for group in groups):
        own = [group for group in groups if group.config.data.benchmark == benchmark]
        fullest = min(
            own,
            key=lambda g: (
                len(parts_off(g.config)),
                g.config.model.backbone != "matcher",
                abs(g.config.tca.probability - 0.5),
            ),
        )
        reference = next((group for group in holders if group in own), fullest)
        page.append(f"<h2>{html.escape(benchmark)}</h2>")
        for table in _tables(benchmark, own, reference):
            for suffix, text in {"md": table.markdown(), "csv": table.csv(), "tex": table.latex()}.items():
                files.write_text(folder / "tables" / f"{table.name}.{suffix}", text)
            page.append(table.html())
            tables.append(table)
        for name, caption, figure in _figures(own, reference):
            if figure is not None:
                page.append(_save_figure(folder, f"{benchmark}_{name}", caption, figure, reference))
    files.write_text(folder / "index.html", "\n".join([*page, "</body></html>\n"]))
    return tables, warnings


def _tables(benchmark: str, groups: list[Group], reference: Group) -> Iterator[Table]:
    yield comparisons.score_table(benchmark, groups)
    if len(groups) > 1:
        yield comparisons.paired_table(benchmark, groups, reference)
    if reference.config.caf.enabled:
        yield comparisons.lambda_table(benchmark, reference)


def _figures(groups: list[Group], reference: Group) -> Iterator[tuple[str, str, canvas.Figure | None]]:
    examples, label = reference.runs[0].examples(), reference.label
    yield "densities", f"Where moments lie, and where {label} puts them", curves.densities(reference)
    yield "phi", "The chance of a counterfactual, φ (bars: deviation over seeds)", curves.phi_curves(groups)
    yield "lambda", "The counterfactual branch's weight, λ (bars: deviation over seeds)", curves.lambda_curves(groups)
    yield "learning", "Learning curves", curves.learning_curves(groups)
    yield "by_position", "Scores by the true moment's position and length", curves.scores_by_position(groups)
    for split in examples["queries"]:
        caption = f"The best and worst queries of {label} on {split}. A red cross marks the truth in each score map"
        yield f"cases_{split}", caption, cases.query_cases(examples, split)
    yield (
        "tca",
        "What TCA does to a training video: its main feature components, with the label boxed",
        cases.tca_pictures(examples),
    )


def _save_figure(folder: files.Path, name: str, caption: str, figure: canvas.Figure, reference: Group) -> str:
    # A figure travels without its page, so it carries its own source.
    made_up = ", made-up data" * (reference.config.data.benchmark == "demo")
    figure.suptitle(
        canvas.literal(f"{reference.config.data.benchmark}{made_up}: {reference.features['name']}", 90),
        fontsize=9,
        color="0.4",
    )
    picture, stem = canvas.render(figure, "png"), re.sub(r"\W", "_", name)
    files.write_bytes(folder / "figures" / f"{stem}.png", picture)
    files.write_bytes(folder / "figures" / f"{stem}.pdf", canvas.render(figure, "pdf"))
    source, text = base64.b64encode(picture).decode(), html.escape(caption)
    return f'<figure><figcaption>{text}</figcaption><img alt="{text}" src="data:image/png;base64,{source}"></figure>'
