"""The paper's tables and figures. The runs are copies of one tiny run, with made-up settings and scores."""

import json
import logging
import re
import shutil

import pytest
from helpers import TINY, json_lines, read_json, read_lines
from matplotlib.colors import to_hex

import caem_jax
from caem_jax.evaluation.report import canvas, plots
from caem_jax.evaluation.summary import run_summary, seeds_summary
from caem_jax.training import sweeps
from caem_jax.training.run import RunOptions

DR = "dR@1,IoU=0.5"


@pytest.fixture
def study(tiny_run, tmp_path):
    """The folders of a study on ActivityNet-CD. The nth run has a dR@1 of 50 + n in test_iid and 20 + n in test_ood."""
    unread = shutil.ignore_patterns("checkpoints", "model", "report", "tensorboard")

    def make(name, seeds=(0,), keep=slice(None)):
        runs = sweeps.plan_sweep(
            "anet_cd", {"train.epochs": TINY["train.epochs"]}, tmp_path / "runs", name, {}, None, seeds
        )
        for number, run in enumerate(runs[keep]):
            shutil.copytree(tiny_run, run.folder.path, ignore=unread)
            run.folder.write_config(run.settings, {"fingerprints": {}})
            metrics = read_json(tiny_run / "metrics.json")
            metrics["splits"]["test_iid"][DR], metrics["splits"]["test_ood"][DR] = 50 + number, 20 + number
            metrics["discount_ratio"]["test_ood"][DR] = 30 / (50 + number)
            for weight, scores in metrics["by_lambda"]["test_ood"].items():
                scores[DR] = 20 + number + 5 * float(weight)
            if not run.settings.model.has_two_branches:
                del metrics["by_lambda"]
            run.folder.metrics_file.write_text(json.dumps(metrics))
        return [run.folder.path for run in runs[keep]]

    return make


@pytest.fixture
def report(tmp_path, monkeypatch, blank_figures):
    """Writes a report with only one kind of figure, and gives its tables and its figures by name."""

    def write(paths, draw=lambda *_: (), **options):
        drawn = []
        monkeypatch.setattr(plots, "drawings", lambda *given: drawn.extend(draw(*given)) or drawn)
        tables, _ = caem_jax.write_report(paths, tmp_path / "report", **options)
        by_name = {table.name.removeprefix("anet_cd_"): table for table in tables}
        return by_name, {drawing.name: drawing.figure for drawing in drawn}

    return write


def lines(table, *columns):
    return [" ".join(str(row[column]) for column in columns) for row in table.rows]


@pytest.mark.parametrize(
    ("name", "parts", "ticks", "printed"),
    [
        ("modules", ["SCL", "TCA", "CAF"], ["✓✗✗", "✗✓✗", "✓✓✗", "✗✓✓", "✓✓✓"], "25.16 24.37 25.23 25.27 26.42"),
        (
            "objectives",
            ["L_rlm", "L_mlm", "L_cl"],
            ["✗✗✗", "✓✗✗", "✓✓✗", "✓✗✓", "✓✓✓"],
            "18.06 25.27 25.91 25.86 26.42",
        ),
    ],
)
def test_an_ablation_has_the_papers_columns_rows_and_figures(study, report, name, parts, ticks, printed):
    tables, _ = report(study(name))
    table = tables[name]
    assert tables.keys() & {"modules", "objectives", "transfer"} == {name}
    columns = [f"dR@1, IoU={iou}\n{split}" for iou in (0.3, 0.5, 0.7) for split in ("IID", "OOD")]
    assert table.header == ["Source", *parts, *columns]
    assert ["".join(row[1:4]) for row in table.rows] == ticks * 2
    measured = [f"measured {20 + number}.00" for number in range(5)]
    assert lines(table, 0, 7) == measured + [f"the paper {figure}" for figure in printed.split()]
    assert table.latex().isascii() and "copied from Jiang" in table.caption


def test_figure_5_is_the_gain_over_the_run_without_caf(study, report):
    # Over two seeds, CAEM has 20 and 22 at λ = 0, and rises by 5 λ. Without CAF it has 21 and 23.
    tables, figures = report(study("lambda", seeds=(0, 1)), lambda comparison, *_: plots.lambda_curves(comparison))
    assert tables["lambda"].title.startswith("Gain in dR@1, IoU=0.5 of CAEM over CAEM w/o CAF")
    assert lines(tables["lambda"], 0, 2)[::5] == ["0 -1.0 ± 2.0", "1 +4.0 ± 2.0", "2 +9.0 ± 2.0"]
    drawn = {own.get_label().strip(): own[0].get_xydata() for own in figures["lambda"].axes[0].containers}
    assert drawn["OOD"][::5].tolist() == [[0, -1], [1, 4], [2, 9]]


def test_figure_4_has_the_discounted_recall_and_the_discount_ratio(study, report):
    _, figures = report(study("phi", keep=slice(6, 12)), lambda comparison, *_: plots.phi_curves(comparison))
    _, ood, ratio = figures["phi"].axes
    drawn = {own.get_label().strip(): own[0].get_xydata().tolist() for own in ood.containers}
    assert drawn == {"CAEM": [[0.7, 20], [0.8, 21], [0.9, 22]], "CAEM w/o CAF": [[0.1, 23], [0.2, 24], [0.3, 25]]}
    assert ratio.containers[0][0].get_ydata().tolist() == pytest.approx([30 / 50, 30 / 51, 30 / 52])


def test_the_transfer_study_gives_the_supplements_figure_and_table(study, report):
    tables, figures = report(study("transfer"), lambda comparison, *_: plots.transfer_bars(comparison))
    bars = [own for own in figures["transfer"].axes[0].containers if hasattr(own, "patches")]
    assert {own.get_label(): list(own.datavalues) for own in bars} == {
        "2D-TAN": [50, 20],
        "2D-TAN + TCA": [51, 21],
        "2D-TAN + TCA + CAF": [52, 22],
    }
    assert lines(tables["transfer"], 1)[:3] == ["VSLNet", "VSLNet + TCA", "VSLNet + TCA + CAF"]
    assert lines(tables["transfer"], 1, 2, 3)[-2:] == ["VSLNet + TCA + CAF 27.41 15.04", "CAEM 28.98 15.54"]


@pytest.fixture
def files_on_activitynet(write):
    queries = [{"qid": f"q{n}", "vid": f"v{n}", "query": f"$say {n}", "duration": 20} for n in range(4)]
    for split in ("train", "test_ood"):
        truth = write(
            f"ActivityNet-CD/{split}.jsonl",
            json_lines(*(q | {"relevant_windows": [[2, 6], [10, 14]]} for q in queries)),
        )
    answers = {"mine": [[2, 3 + n, 1] for n in range(4)], "rival": [[8, 9 + n, 1] for n in range(4)]}
    paths = [
        write(
            f"{name}.jsonl",
            json_lines(*(q | {"pred_relevant_windows": [a]} for q, a in zip(queries, own, strict=True))),
        )
        for name, own in answers.items()
    ]
    return paths, truth.parent


def test_files_of_predictions_stand_beside_the_paper_and_its_rivals(report, files_on_activitynet):
    paths, truth = files_on_activitynet
    tables, _ = report(paths, annotations=truth)
    assert lines(tables["paper_recall"], 0, 1, 3, 4) == [
        "measured mine unknown 50.00",
        "measured rival unknown 0.00",
        "the paper VSLNet not stated 25.40",
        "the paper SVTG not stated 24.57",
        "the paper MomentDiff not stated 26.96",
        "the paper BSSARD not stated 27.02",
        "the paper CAEM C3D 28.98",
    ]
    assert lines(tables["paper_discounted"], 1, 2, 4)[-2:] == ["DFM ACM MM'23 24.32", "CAEM ACM MM'24 26.42"]


def test_figure_6_has_the_chosen_queries_with_every_methods_bar_and_the_density(report, files_on_activitynet):
    paths, truth = files_on_activitynet
    _, figures = report(paths, lambda comparison, ids, _: plots.cases(comparison, ids), annotations=truth, query="q2")
    timeline, density = figures["cases_test_ood"].axes
    assert [(bar.get_x(), bar.get_width()) for bar in timeline.patches] == [(2, 4), (10, 4), (2, 3), (8, 3)]
    assert density.images and density.lines[0].get_xydata().tolist() == [[0.1, 0.3], [0.5, 0.7]]
    with pytest.raises(caem_jax.CaemError, match=r"'q9'.*q0, q1"):
        report(paths, annotations=truth, query=["q2", "q9"])


def test_a_method_has_one_colour_in_every_figure(study, report, monkeypatch):
    monkeypatch.setattr(plots, "FEWEST_IN_A_BIN", 1)
    runs = study("transfer", keep=slice(3))
    _, figures = report(runs, plots.drawings, baseline=runs[2])
    colours = list(map(to_hex, canvas.COLOURS[:3]))
    for name in ("learning", "by_position"):
        assert [to_hex(own[0].get_color()) for own in figures[name].axes[0].containers] == colours
    assert [to_hex(bar.get_facecolor()) for bar in figures["transfer"].axes[0].patches[::2]] == colours
    _, *answers = figures["cases_test_ood"].axes[0].patches
    assert [to_hex(bar.get_facecolor()) for bar in answers] == [colours[2], *colours[:2]]  # The reference is first.
    assert {to_hex(own[0].get_color()) for own in figures["lambda"].axes[0].containers} == {colours[2]}


def test_bins_with_too_few_moments_are_shaded_and_explained(report, write):
    rows = "".join(f"{n},0,9,x,50\n" for n in range(5)) + "late,41,50,x,50\n"
    truth = write("mine/test.csv", "video,start,end,query,duration\n" + rows)
    _, figures = report(write("p.csv", "start,end\n" + "0,6\n" * 6), plots.drawings, annotations=truth)
    midpoints, _ = figures["by_position"].axes
    assert midpoints.lines[0].get_xydata().tolist() == [[0.1, 100]]
    assert sorted(span.get_x() for span in midpoints.patches) == [0.2, 0.4, 0.6, 0.8]
    assert any("fewer than 5 moments" in text.get_text() for text in figures["by_position"].legends[0].texts)


def test_the_picture_of_tca_has_both_edits_and_no_label_covers_them(tiny_run):
    ((_, _, figure, _),) = plots.tca_pictures(read_json(tiny_run / "examples.json")["tca"])
    assert [panel.get_title()[:7] for panel in figure.axes[::2]] == ["A short", "A long "]
    assert all(panel.patches[0].get_y() > panel.images[0].get_extent()[3] for panel in figure.axes)


def test_the_page_and_the_terminal_have_results_first_and_each_note_once(caem, study, tmp_path, monkeypatch):
    monkeypatch.setattr(canvas, "render", lambda *_: b"")
    runs = study("lambda")
    query = read_lines(runs[0] / "truth/test_ood.jsonl")[1]["qid"]
    printed = caem("report", *runs, f"--query={query}", f"--output={tmp_path / 'report'}").out
    page = (tmp_path / "report/index.html").read_text()
    for text in (page, printed):
        assert text.count("Features: ") == text.count("copied from Jiang") == 1
        assert text.rindex("Recall beside") < text.rindex("Bias audit") < text.index("Features: ")
    assert page.index("<img") < page.rindex("Scores and baselines") and "quartile" not in page
    assert set(re.findall('href="#(.*?)"', page)) == set(re.findall(' id="(.*?)"', page))
    assert "Features: " in (tmp_path / "report/tables/anet_cd_compact.md").read_text()


def test_a_summary_on_the_papers_benchmark_has_its_rows_unless_the_videos_were_changed(tiny_run):
    metrics = read_json(tiny_run / "metrics.json")
    assert metrics["benchmark"] == "demo" and "the paper" not in run_summary(metrics)
    metrics["benchmark"] = "anet_cd"
    for text in (run_summary(metrics), seeds_summary([metrics, metrics])):
        assert re.search(r"\nCAEM +C3D +51.55 +28.98 +36.36 +15.54 +46.07 +26.42 +33.92 +14.80\n", text)
        assert re.search(r"\nDFM +not stated +45.92 +24.32", text)
    assert "the paper" not in run_summary(metrics | {"shift": 10})


def test_only_a_model_that_learnt_presence_prints_its_auroc(tiny_run):
    metrics = read_json(tiny_run / "metrics.json")
    assert "presence AUROC" in metrics["splits"]["test_ood"] and "AUROC" not in run_summary(metrics)
    assert "Presence AUROC on test_ood" in run_summary(metrics | {"has_presence": True})


def test_only_the_first_run_of_a_sweep_tells_of_its_epochs_and_all_may_warn(tmp_path, monkeypatch, caplog):
    narrator = logging.getLogger("caem_jax.training.seed")
    monkeypatch.setattr(sweeps, "train_runs", lambda *_: (narrator.info("Epoch"), narrator.warning("Doubt")))
    with caplog.at_level(logging.INFO, "caem_jax"):
        sweeps.train_sweep(sweeps.plan_sweep("demo", {}, tmp_path, "main", {}, None, [0]), False, RunOptions())
        narrator.info("Epoch")
    assert [text for text in caplog.messages if "Run" not in text] == ["Epoch", "Doubt", "Doubt", "Doubt", "Epoch"]
