"""QVHighlights and TACoS from their published layouts, with made-up content, and the ceiling of a grid."""

import json
import re

import numpy as np
import pytest
from helpers import FIXTURES, TINY, json_lines, random_rows, read_json, read_lines, write_hdf5

import caem_jax


def query(n, **more):
    return {"qid": n, "query": f"event {n}", "duration": 20, "vid": f"v{n}_0.0_20.0"} | more


@pytest.fixture(scope="module")
def qv_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qvhighlights")
    labels = {
        "relevant_windows": [[2, 6], [10, 14]],
        "relevant_clip_ids": [1, 2, 5, 6],
        "saliency_scores": [[4, 3]] * 4,
    }
    for name in ("data", "features/slowfast_features", "features/clip_features", "features/clip_text_features"):
        (folder / name).mkdir(parents=True)
    splits = {"train": (range(8), labels), "val": (range(8, 12), labels), "test": (range(12, 14), {})}
    for split, (numbers, more) in splits.items():
        (folder / f"data/highlight_{split}_release.jsonl").write_text(json_lines(*(query(n, **more) for n in numbers)))
    (folder / "data/subs_train.jsonl").write_text("not a split")
    absent = [query(n, vid=query(8 + (n + 1) % 4)["vid"], relevant_windows=[[0, 0]]) for n in range(8, 12)]
    (folder / "absent.jsonl").write_text(json_lines(*absent))
    for n in range(14):
        for stream, rows, width in (("slowfast", 10, 6), ("clip", 11, 4)):
            np.savez(folder / f"features/{stream}_features/{query(n)['vid']}", features=random_rows(rows, width, n))
        tokens = random_rows(3, 4, n)
        np.savez(folder / f"features/clip_text_features/qid{n}", last_hidden_state=tokens, pooler_output=tokens[0])
    data = {"data.annotations": "data", "data.features": "features", "data.absent": "absent.jsonl"}
    quick = {"train.epochs": 1, "caf.enabled": False, "tca.probability": 0, "loss.contrast": 0}
    config = caem_jax.load_config("qvhighlights", TINY | quick | {key: folder / name for key, name in data.items()})
    return caem_jax.train(config, folder / "run").folder


def test_qvhighlights_is_chosen_by_map_and_writes_its_submission(qv_run):
    summary = read_json(qv_run / "metrics.json")
    assert summary["selection"]["metric"] == "mAP" and "at or above" in summary["conventions"]["hit"]
    assert summary["selection"]["score"] == pytest.approx(summary["splits"]["val"]["mAP"])
    assert (summary["features"]["name"], summary["features"]["width"]) == ("slowfast_features + clip_features", 10)
    for split, ids in {"val": [8, 9, 10, 11], "test": [12, 13]}.items():
        lines = read_lines(qv_run / f"submission/hl_{split}_submission.jsonl")
        assert [line["qid"] for line in lines] == ids
        assert list(lines[0]) == ["qid", "vid", "query", "pred_relevant_windows", "pred_saliency_scores"]
        assert all(len(line["pred_saliency_scores"]) == 10 and max(line["pred_saliency_scores"]) > 0 for line in lines)


@pytest.mark.parametrize("published", [False, True])
def test_score_gives_a_runs_files_the_runs_own_figures(qv_run, published):
    data = qv_run.parent
    truth = data / "data/highlight_val_release.jsonl" if published else qv_run / "truth/val.jsonl"
    absent = [data / "absent.jsonl"] * published
    result = caem_jax.score(truth, qv_run / "predictions/val.jsonl", inclusive=True, absent=absent)
    summary = read_json(qv_run / "metrics.json")
    stored = summary["splits"]["val"]
    assert {"highlight mAP,good", "rejection", "presence AUROC"} <= stored.keys()
    assert {name: result[name] for name in stored} == pytest.approx(stored)
    assert summary["intervals"]["val"]["mIoU"] == pytest.approx(result["interval"]["mIoU"])


@pytest.mark.usefixtures("blank_figures")
def test_a_report_scores_a_run_afresh_by_other_rules(qv_run, tmp_path):
    (table, *_), _ = caem_jax.write_report(qv_run, tmp_path, ious=[0.05], ranks=[10], inclusive=False)
    fresh = caem_jax.score(qv_run / "truth/val.jsonl", qv_run / "predictions/val.jsonl", ious=[0.05], ranks=[10])
    assert table.header[5] == "R@10,IoU=0.05" and table.rows[0][5].value == fresh["R@10,IoU=0.05"] > 0


def test_evaluate_across_a_corpus_writes_what_score_reads(qv_run, tmp_path):
    rules = {"corpus": True, "ious": [0.1], "ranks": [1, 4]}
    scores = caem_jax.evaluate(qv_run, "val", output=tmp_path, **rules).scores["val"]
    result = caem_jax.score(qv_run / "truth/val.jsonl", tmp_path / "predictions/val.jsonl", inclusive=True, **rules)
    assert {name: result[name] for name in scores} == pytest.approx(scores) and scores["video R@4"] == 100
    assert len(set(read_lines(tmp_path / "predictions/val.jsonl")[0]["span_videos"])) > 1


@pytest.mark.usefixtures("blank_figures")
def test_a_report_that_lacks_answers_to_absent_queries_gives_commands_that_work(caem, qv_run, write, tmp_path):
    absent = write("other.jsonl", json_lines(*(query(n, vid=query(n + 8)["vid"]) for n in range(4))))
    common = [f"--absent={absent}", f"--output={tmp_path / 'report'}"]
    advice = caem("report", f"--row=Ours={qv_run}", *common, status=2).err
    first, second = re.findall("`(.*?)`", advice.replace("FILE", str(absent)).replace("FOLDER", str(tmp_path / "ev")))
    printed = caem(*first.split()[1:]).out
    assert "Rejection on val" in printed and "has not learnt presence" in printed  # Its test split has no labels.
    assert "ev/predictions/val.jsonl" in caem("report", tmp_path / "ev", *common, status=2).err
    assert "is a hit" in caem("report", *second.split(), *common).out
    assert "Results on QVHighlights" in (tmp_path / "report/tables/qvhighlights_compact.tex").read_text()


@pytest.mark.usefixtures("blank_figures")
def test_a_report_on_a_subset_says_so_and_keeps_a_runs_examples_beside_a_file(qv_run, write, tmp_path):
    theirs = write("theirs.jsonl", json_lines(*(query(n, pred_relevant_windows=[[2, 6, 1]]) for n in range(8, 18))))
    tables, _ = caem_jax.write_report([], tmp_path / "r", "Theirs", rows={"Ours (new)": qv_run, "Theirs": theirs})
    assert all("There are 4 queries in val." in table.caption and "subset" in table.caption for table in tables)
    assert any("6 of the 10 predictions in theirs.jsonl" in note for note in tables[0].notes)
    figures = {path.stem.removeprefix("qvhighlights_"): path.read_text() for path in tmp_path.glob("r/figures/*.tex")}
    assert "Ours (new)" in figures["densities_ours_new"] and "tca" in figures
    assert all("Theirs" in figures[name] for name in ("cases_val", "densities_theirs"))


def test_a_new_file_on_the_runs_videos_is_not_taken_for_the_runs_own(write):
    old = FIXTURES / "format_1"
    new = write("new.csv", (old / "moments.csv").read_text().replace("a person", "person"))
    result = caem_jax.evaluate(old / "run", overrides={"data.annotations": new, "data.features": old / "features"})
    assert list(result.scores) == ["all"] and "videos that the model trained on" in str(result)
    assert "carved" not in str(result) and "have changed since" not in str(result)


@pytest.mark.parametrize(
    ("variant", "changes", "expected"),
    [
        # On 32 steps of 15 s, the moments of 4, 15 and 15 s overlap their best cells by 4/15, 1 and 1/2.
        ("", {"model.clips": 32}, [100, 100 / 3, 100 * (4 / 15 + 1.5) / 3]),
        ("tan2d", {"model.clips": 32}, [100, 100 / 3, 100 * (4 / 15 + 1.5) / 3]),
        ("vslnet", {"model.clips": 128}, [100, 100 / 3, 100 * (4 / 15 + 1.5) / 3]),  # which has a step for each row
        ("detr", {}, None),
    ],
)
def test_check_gives_the_ceiling_of_a_grid_on_tacos(write, tmp_path, variant, changes, expected):
    video = {"timestamps": [[10, 50], [150, 300], [375, 525]], "sentences": ["a"] * 3, "fps": 10, "num_frames": 4800}
    for split in ("train", "val", "test"):
        write(f"tacos/{split}.json", json.dumps({f"{split}.avi": video}))
    features = write_hdf5(tmp_path / "f.h5", {f"{split}.avi": random_rows(32) for split in ("train", "val", "test")})
    data = {"data.annotations": tmp_path / "tacos", "data.features": features, "data.word_vectors": write("w", "a 1 0")}
    report = caem_jax.check(caem_jax.load_config(f"tacos:{variant}", data | changes))
    ceiling = report["splits"]["test"].get("ceiling")
    assert (ceiling and [ceiling[key] for key in ("R@1,IoU=0.1", "R@1,IoU=0.5", "mIoU")]) == pytest.approx(expected)
    assert any("can hit only 33%" in note for note in report["notes"]) == bool(expected)
