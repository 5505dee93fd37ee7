import csv
import io
import json
import os
import shutil
import subprocess

import pytest
from helpers import FIXTURES, TINY, flags, read_json

from caem_jax.evaluation.report import plots
from caem_jax.evaluation.report.canvas import plot_answers
from caem_jax.evaluation.report.page import write_report
from caem_jax.evaluation.report.runs import label_among, load_runs
from caem_jax.evaluation.run_metrics import RunMetrics, as_json
from caem_jax.evaluation.tables import Estimate, Table, with_best_marked
from caem_jax.inference.grounder import Moment
from caem_jax.training.studies import STUDIES
from caem_jax.training.sweeps import plan_sweep

HOSTILE = "=<script>a_b & 50% | $x$ \\input"


@pytest.fixture
def copy_run(tiny_run, tmp_path):
    """A copy of the tiny run that claims another seed, score, φ or feature set."""

    def copy(seed=0, score=50, features=None, phi=0.5):
        folder = shutil.copytree(tiny_run, tmp_path / "runs" / f"{seed}_{phi}_{bool(features)}")
        config, metrics = read_json(folder / "config.json"), read_json(folder / "metrics.json")
        config["seed"], config["tca"]["probability"], metrics["splits"]["test_iid"]["R@1,IoU=0.5"] = seed, phi, score
        if features:
            metrics["features"]["name"], config["fingerprints"]["features"] = features, "other"
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "metrics.json").write_text(json.dumps(metrics))
        return folder

    return copy


@pytest.fixture
def scores_of(tmp_path, monkeypatch):
    """The first table of a report on these runs."""
    monkeypatch.setattr(plots, "drawings", lambda *_: ())
    return lambda runs: write_report(runs, tmp_path / "report")[0][0]


def labels_of(paths):
    firsts = [seeds[0] for seeds in load_runs(paths)[0]]
    return [label_among(run, firsts) for run in firsts]


def test_seeds_give_a_mean_and_a_deviation_and_one_seed_gives_none(copy_run, scores_of):
    runs = [copy_run(seed, score) for seed, score in enumerate((44, 46, 48))]
    three, one = (scores_of(chosen).rows[0] for chosen in (runs, runs[:1]))
    assert list(map(str, three[4:6])) == ["3", "46.0 ± 2.0"] and list(map(str, one[4:6])) == ["1", "44.0"]


def test_a_report_names_both_feature_sets_and_warns(caem, copy_run, tmp_path):
    first, _ = copy_run(), copy_run(features=HOSTILE)
    output = caem("report", tmp_path / "runs", f"--output={tmp_path / 'report'}", f"--baseline={first}")
    assert "different features" in output.err and "made_up_features.hdf5" in output.err and HOSTILE in output.err
    assert "+0.0 [+0.0, +0.0]" in output.out  # the same predictions
    page = (tmp_path / "report" / "index.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page
    names = {path.name for path in (tmp_path / "report").rglob("demo_*")}
    assert {
        f"demo_{table}.{kind}" for table in ("scores", "paired", "lambda") for kind in ("md", "csv", "tex")
    } <= names
    figures = ("lambda", "learning", "cases_test_ood", "tca")
    assert {f"demo_{figure}.{kind}" for figure in figures for kind in ("png", "pdf")} <= names
    assert any(name.startswith("demo_densities_demo") for name in names)


def test_a_label_names_only_what_is_unusual(copy_run):
    usual, other = copy_run(), copy_run(phi=0.3)
    labels = labels_of([usual, other, copy_run(features="other")])
    assert ["tca.probability" in label for label in labels] == [False, True, False] and len(set(labels)) == 3
    assert all("tca.probability" in label for label in labels_of([usual, other]))


def test_text_stays_text_in_every_format():
    table = Table("t", "title", ["name", "score"], [[HOSTILE, Estimate(-1.0, 0.5)]], [])
    assert r"=\<script\>a_b \& 50% \| \$x\$ \\input" in table.markdown()
    assert r"a\_b \& 50\% \textbar{} \$x\$ \textbackslash{}input & $-$1.0 $\pm$ 0.5" in table.latex()
    assert list(csv.reader(io.StringIO(table.csv()))) == [["name", "score", "score sd"], ["'" + HOSTILE, "-1.0", "0.5"]]


@pytest.mark.parametrize(("study", "count"), list(zip(STUDIES, (3, 5, 5, 18, 2, 6, 3, 7, 8), strict=True)))
def test_studies_have_their_runs(study, count):
    runs = plan_sweep("charades_cd:small", {}, "sweep", study, {}, None, [0, 1])
    assert len({run.folder.path for run in runs}) == 2 * count


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_a_sweep_runs_one_index_and_skips_what_is_finished(caem, tiny_run, tmp_path):
    shutil.copytree(tiny_run, tmp_path / "demo" / "full" / "seed_0")
    command = ["sweep", "--config=demo", *flags(TINY), "--study=lambda", "--seeds=0", f"--workdir={tmp_path}"]
    assert [line.split("\t")[1] for line in caem(*command, "--list").out.splitlines()] == ["finished", "to do"]
    assert "Epoch 3" in caem(*command, "--index=1").err
    whole = caem(*command)
    assert whole.err.count("already finished") == 2 and "demo, no CAF" in whole.out
    assert "Gain in dR@1" in whole.out and "Bias audit" not in whole.out
    assert "from 0 to 1" in caem(*command, "--index=2", status=2).err


@pytest.mark.slow
def test_the_page_stands_alone_in_a_browser(tiny_run, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    probe = "<script>onload = () => document.title = 'drawn ' + [...document.images].filter(i => i.naturalWidth).length + ' of ' + document.images.length + ', fetched ' + performance.getEntriesByType('resource').length</script>"  # noqa: E501
    (tmp_path / "alone.html").write_text((tiny_run / "report" / "index.html").read_text() + probe)
    options = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync"
    )
    options += " --no-sandbox" * (os.geteuid() == 0)
    command = [
        browser,
        *options.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
    ]
    page = subprocess.run(
        [*command, (tmp_path / "alone.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    assert "<title>drawn 6 of 6, fetched 0</title>" in page and "blind: whole video" in page


def edit(path, change):
    change(content := read_json(path))
    path.write_text(json.dumps(content))


def test_latex_uses_booktabs_groups_columns_and_marks_the_best():
    rows = with_best_marked(
        [["a", Estimate(1), Estimate(2.01)], ["b", Estimate(3), Estimate(2.04)], ["c", "", Estimate(0)]], [1, 2]
    )
    latex = Table("t", "title", ["method", "test\nR", "test\nmIoU"], rows, []).latex()
    assert r"a & 1.0 & \textbf{2.0} \\" in latex and r"b & \textbf{3.0} & \textbf{2.0} \\" in latex
    assert all(part in latex for part in (r"\toprule", r"\multicolumn{2}{c}{test}", r"\cmidrule(lr){2-3}"))


def test_files_stand_beside_runs_under_the_users_names(caem, tiny_run, tmp_path):
    theirs = ",".join(str(tiny_run / "predictions" / f"{split}.jsonl") for split in ("test_iid", "test_ood"))
    rows = [f"--row=λ=0 {HOSTILE}={theirs}", f"--row=Ours={tiny_run}"]
    options = ["--columns=mIoU,R1@0.3", "--splits=test_ood,test_iid", "--baseline=Ours", f"--output={tmp_path}"]
    assert "+0.0 [+0.0, +0.0] | 1.000" in caem("report", *rows, *options).out
    header, first, second = csv.reader(io.StringIO((tmp_path / "tables" / "demo_compact.csv").read_text()))
    assert header == ["method", "test_ood mIoU", "test_ood R@1,IoU=0.3", "test_iid mIoU", "test_iid R@1,IoU=0.3"]
    assert (first[0], second[0]) == (f"λ=0 {HOSTILE}", "Ours") and first[1:] == second[1:]
    assert float(first[1]) == pytest.approx(
        read_json(tiny_run / "metrics.json")["splits"]["test_ood"]["mIoU"], abs=1e-3
    )
    for figure in (tmp_path / "figures").glob("*.pdf"):
        assert b"/MediaBox [ 0 0 234 " in figure.read_bytes()  # 3.25 inches
    if shutil.which("pdflatex"):
        tables = "".join(path.read_text() for path in (tmp_path / "tables").glob("*.tex"))
        preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}"
        (tmp_path / "paper.tex").write_text(preamble + tables + r"\end{document}")
        subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, capture_output=True)


@pytest.fixture
def files_only(write):
    truth = write("mine/test.csv", "video,start,end,query,duration\na,0,10,x,50\nb,0,10,y,50\n")
    return truth, [
        write(f"{name}.csv", f"video,start,end\na,0,{end}\nb,0,{end}\n") for name, end in (("p", 4), ("q", 8))
    ]


@pytest.mark.usefixtures("blank_figures")
def test_redoing_a_report_leaves_none_of_the_old_one_and_touches_nothing_else(files_only, write, tmp_path):
    (truth, paths), output = files_only, tmp_path / "report"
    write("report/index.html", "<title>caem-jax report</title><h2>demo</h2>")  # as the first release wrote it
    old, own = (
        write("report/figures/demo_phi.png", ""),
        [write(f"report/{n}", "mine") for n in ("tables/demo_mine.csv", "a")],
    )
    tables, _ = write_report([], output, rows={"seeds": paths, "one": paths[0]}, annotations=truth, train=truth)
    assert str(tables[0].rows[0][-2]) == "60.0 ± 28.3" and "mine_audit" in [table.name for table in tables]
    write_report(paths[0], output, annotations=truth)
    assert sorted(path.name for path in output.glob("tables/*.csv")) == [
        "demo_mine.csv",
        "mine_compact.csv",
        "mine_intervals.csv",
        "mine_scores.csv",
    ]
    assert not old.exists() and all(path.read_text() == "mine" for path in own)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--columns=R1@0.9", "Choose --columns among"), ("--splits=ood", "among test"), ("--row=a=nowhere", "NAME=PATH")],
)
def test_a_wrong_choice_is_refused_before_anything_is_written(caem, files_only, tmp_path, flag, message):
    truth, paths = files_only
    assert message in caem("report", *paths, f"--annotations={truth}", flag, f"--output={tmp_path / 'r'}", status=2).err
    assert "--annotations" in caem("report", *paths, f"--output={tmp_path / 'r'}", status=2).err
    assert not (tmp_path / "r").exists()


@pytest.mark.parametrize("name", ["config.json", "metrics.json", "truth/test_ood.jsonl", "predictions/test_ood.jsonl"])
def test_one_unreadable_run_is_left_out(copy_run, name):
    good, bad = copy_run(), copy_run(seed=1)
    (bad / name).write_bytes((bad / name).read_bytes()[:50])
    (seeds,), (warning,) = load_runs([good, bad])
    assert len(seeds) == 1 and f"{bad} cannot be read" in warning


@pytest.mark.parametrize("field", ["splits", "features", "baselines", "by_lambda", "discount_ratio", "precision"])
def test_a_run_with_an_edited_result_is_left_out(copy_run, field):
    good, bad = copy_run(), copy_run(seed=1)
    edit(bad / "metrics.json", lambda metrics: metrics.update({field: {"test_ood": {"n": "many"}}}))
    (seeds,), (warning,) = load_runs([bad, good])
    assert len(seeds) == 1 and f"{bad} cannot be read" in warning


def test_nothing_to_report_is_one_plain_message(caem, copy_run, tmp_path):
    command = ["report", run := copy_run(), f"--output={tmp_path / 'report'}"]
    (run / "metrics.json").write_text("{")
    assert caem(*command, status=2).err.startswith(f"caem: The run in {run} cannot be read.")
    (run / "metrics.json").unlink()
    message = caem(*command, status=2).err
    assert message == f"caem: Training has not finished in {run}. Repeat its command to finish it.\n"


@pytest.mark.usefixtures("blank_figures")
def test_a_report_needs_none_of_a_users_classes_and_survives_cut_examples(caem, copy_run, tmp_path):
    def own_parts(config):
        config["data"]["benchmark"], config["model"]["backbone"] = "/x/my.py:Kitchen", "/x/my.py:Net"

    def more_scores(metrics):
        metrics["splits"]["test_ood (unseen)"] = metrics["splits"]["test_ood"]
        metrics["zero_shot"] = metrics["splits"]

    for run in (runs := [copy_run(), copy_run(seed=1)]):
        edit(run / "config.json", own_parts), edit(run / "metrics.json", more_scores)
        (run / "examples.json").write_text('{"cells": [')
    edit(
        runs[1] / "config.json",
        lambda c: (c.update(options={"Net": {"depth": 3}}), c["fingerprints"].update(code="c0de")),
    )
    output = caem("report", *runs, f"--output={tmp_path / 'report'}")
    assert "examples.json cannot be read" in output.err and "| test_ood | zero-shot |" in output.out
    assert "demo, options.Net.depth=3 |" in output.out and "/x/my.py" not in output.out
    assert (tmp_path / "report" / "tables" / "Kitchen_scores.tex").exists()


@pytest.mark.usefixtures("blank_figures")
def test_a_strangers_page_is_replaced_only_when_asked(caem, files_only, write, tmp_path):
    (truth, paths), page = files_only, write("site/index.html", "mine")
    command = ["report", paths[0], f"--annotations={truth}", f"--output={page.parent}"]
    assert "--overwrite" in caem(*command, status=2).err and page.read_text() == "mine"
    caem(*command, "--overwrite")
    page.unlink()  # as if the report had been stopped before its page
    caem(*command)
    assert "caem-jax report" in page.read_text()


def test_the_scores_say_how_each_row_was_computed(copy_run, scores_of):
    def notes():
        return [note for note in scores_of(runs).notes if "Trained" in note]

    runs = [copy_run(), copy_run(phi=0.3)]
    usual = "Trained with float32 values, products in float32 and data on the device, on 1 × cpu in 1 process"
    assert notes() == [f"{usual}."]
    edit(runs[1] / "metrics.json", lambda metrics: metrics.update(placement="host"))
    assert notes() == [
        f"{usual}: demo, tca.probability=0.5.",
        f"{usual.replace('device', 'host')}: demo, tca.probability=0.3.",
    ]


def test_a_query_whose_bytes_were_not_utf8_is_plotted(tmp_path):
    plot_answers(tmp_path / "a.png", [os.fsdecode(b"caf\xe9 $x^")], [[Moment(1, 2, 0.5)]], 10, None)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("count", [plots.FEWEST_IN_A_BIN - 1, plots.FEWEST_IN_A_BIN])
def test_scores_by_position_are_drawn_only_from_enough_queries(write, tmp_path, count):
    truth = write(
        "mine/test.csv", "video,start,end,query,duration\n" + "".join(f"{n},0,9,x,50\n" for n in range(count))
    )
    write_report(write("p.csv", "start,end\n" + "0,6\n" * count), tmp_path / "report", annotations=truth)
    assert (tmp_path / "report/figures/mine_by_position.pdf").exists() == (count == plots.FEWEST_IN_A_BIN)


def test_a_warning_about_any_seed_is_shown_with_its_method(copy_run, scores_of):
    runs = [copy_run(), copy_run(phi=0.3), copy_run(seed=1, phi=0.3)]
    edit(runs[2] / "metrics.json", lambda metrics: metrics["notes"].append("It is no better."))
    notes = scores_of(runs).notes
    assert "demo, tca.probability=0.3: It is no better." in notes and sum("is made up" in note for note in notes) == 1


def test_a_result_is_read_as_it_was_written_in_every_release(tiny_run):
    stored = read_json(tiny_run / "metrics.json")
    assert as_json(RunMetrics.of(stored)) == stored
    for path in FIXTURES.glob("format_*/**/metrics.json"):
        assert as_json(RunMetrics.of(read_json(path))).items() >= read_json(path).items()


def test_a_run_without_a_limit_is_not_labelled_with_one(copy_run):
    whole, *short = runs = [copy_run(), copy_run(seed=1), copy_run(phi=0.3)]
    for run in short:
        edit(run / "config.json", lambda config: config["train"].update(max_steps=5))
    assert labels_of([whole, short[0]]) == ["demo", "demo, train.max_steps=5"]
    assert ["train.max_steps" in label for label in labels_of(runs)] == [False, True, True]


def test_a_caption_tells_of_a_subset_by_the_runs_counts_and_not_by_its_notes(copy_run, scores_of):
    run = copy_run()
    edit(run / "metrics.json", lambda metrics: metrics["notes"].append("All queries have features."))
    assert "subset" not in scores_of([run]).caption
    edit(run / "check.json", lambda check: check["files"]["train"].update(queries_without_features=1))
    assert "Only a subset" in scores_of([run]).caption
