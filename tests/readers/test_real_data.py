"""Published files, against counts and scores recorded elsewhere."""

import json
import shutil

import numpy as np
import pytest

from caem_jax import files, metrics
from caem_jax.data import benchmarks, downloads, splits
from caem_jax.evaluation.results import blind_baseline
from caem_jax.evaluation.scoring import score_report
from caem_jax.readers.annotations import read_annotations, read_durations
from caem_jax.readers.features import Features
from caem_jax.readers.predictions import read_predictions

# Rows, and rows dropped, for each split in order.
COUNTS = {
    "charades_cd": [(11_071, 0), (859, 0), (823, 0), (3_375, 3)],
    "activitynet_cd": [(51_415, 0), (3_521, 0), (3_443, 0), (13_578, 4)],
    "charades_cg": [(8_281, 0), (3_096, 0), (3_442, 0), (695, 0)],
    "activitynet_cg": [(36_724, 4), (15_712, 0), (12_028, 0), (3_920, 0)],
    "charades_sta": [(12_408, 4), (3_720, 0)],
    "activitynet_captions": [(37_421, 4), (17_505, 0), (17_031, 0)],
}


@pytest.mark.parametrize("name", COUNTS)
def test_counts(real_data, name, tmp_path):
    folder = shutil.copytree(real_data / name, tmp_path / name, ignore=shutil.ignore_patterns("charades_fig*"))
    read = [read_annotations(path) for path in splits.split_files(files.Path(folder)).values()]
    assert [(len(file.queries) + len(file.dropped), len(file.dropped)) for file in read] == COUNTS[name]
    assert all(query.duration > 0 for file in read for query in file.queries)
    assert not any(file.notes for file in read)
    assert name != "charades_cd" or len(read[0].clipped) == 1_652


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("charades", ["--noclip"], [3375, 63.85, 46.84, 27.47, 54.36, 42.36, 25.95, 44.28]),
        ("charades", [], [3372, 63.82, 47.27, 27.85, 54.64, 42.82, 26.33, 44.54]),
        ("charades", ["--inclusive"], [3372, 63.88, 47.84, 28.17, 54.67, 43.29, 26.63, 44.54]),
        ("activitynet", ["--noclip"], [13578, 42.14, 24.58, 13.47, 34.09, 22.27, 12.90, 30.21]),
    ],
)
def test_published_predictions(caem, real_data, name, flags, expected):
    (truth,) = (real_data / f"{name}_cd").glob("*test_ood.json")
    predictions = real_data / "predictions" / f"shuffling_{name}_cd_test_ood.json"
    result = json.loads(caem("score", f"--annotations={truth}", f"--predictions={predictions}", "--json", *flags).out)
    names = ["n", *(f"{kind}@1,IoU={iou}" for kind in ("R", "dR") for iou in (0.3, 0.5, 0.7)), "mIoU"]
    assert [result[name] for name in names] == pytest.approx(expected, abs=0.01)


def test_the_whole_video_baseline(real_data):
    tests = {
        split: read_annotations(real_data / "activitynet_cd" / f"anet_{split}.json").queries
        for split in ("test_iid", "test_ood")
    }
    whole = blind_baseline((0, 1), tests, metrics.USUAL).splits
    assert [scores["R@1,IoU=0.7"] for scores in whole.values()] == pytest.approx([13.77, 0], abs=0.01)


def test_the_clip_subset(caem, real_data):
    sources = {
        "annotations": "charades_cd",
        "features": "charades_clip_b32_1fps.hdf5",
        "word_vectors": "glove.840B.300d.charades.txt",
    }
    flags = [f"--config.data.{key}={real_data / name}" for key, name in sources.items()]
    report = json.loads(caem("check", "--config=charades_cd", "--json", *flags).out)
    assert [split["queries"] for split in report["splits"].values()] == [2575, 193, 210, 742]
    assert report["splits"]["train"]["position_bias"]["best_fixed_window"] == [0, 0.3]


def test_every_sample_is_read(real_data):
    samples = real_data / "samples"
    for path in samples.glob("*.json*"):
        if "durations" in path.name:
            assert read_durations([files.Path(path)])["AKKWU"] == 12.17
        elif path.name.startswith("pred_"):
            assert read_predictions(path)[0].spans[0] == (0, 70, 0.9986)
        else:
            assert read_annotations(path).queries[0].duration > 0
    tacos, converted = (
        read_annotations(samples / name).queries[0] for name in ("tacos_test.json", "lighthouse_tacos.jsonl")
    )
    np.testing.assert_allclose(tacos.windows, converted.windows)
    with Features([samples]) as folder, Features(sorted(samples.glob("women_*.npy"))) as joined:
        assert folder.read("00607").shape[1] == folder.read("3MSZA").shape[1] == 512
        assert joined.read_only_video().shape[1] == 2048


@pytest.mark.parametrize("name", ["charades_cd", "charades_cg", "anet_cd", "anet_cg"])
def test_pinned_checksums_are_the_published_files(real_data, name):
    for remote in (remote for remote in benchmarks.BENCHMARKS[name].annotations if remote.sha256):
        path = real_data / name.replace("anet", "activitynet") / remote.url.rsplit("/", 1)[1]
        assert downloads.checksum(remote, files.Path(path)) == remote.sha256


def test_cbps_published_figures(real_data):
    truth, predictions = real_data / "charades_sta" / "charades_sta_test.txt", real_data / "predictions"
    result = score_report(truth, predictions / "cbp_charades_sta_test.json", clip=False)
    names = [*(f"R@1,IoU={iou}" for iou in (0.3, 0.5, 0.7)), "mIoU"]
    assert [result[name] for name in names] == pytest.approx([53.41, 36.21, 17.98, 35.70], abs=0.005)
    assert result["notes"] == []
    timechat = score_report(truth, predictions / "timechat_charades_sta_500.json")
    assert (timechat["n"], timechat["missing"], timechat["unused"]) == (3720, 3720 - 220, 0)


def test_the_official_qvhighlights_figures(real_data):
    folder = real_data / "qvhighlights"
    official = json.loads((folder / "sample_val_preds_metrics_raw.json").read_text())
    result = score_report(folder / "highlight_val_release.jsonl", folder / "sample_val_preds.jsonl", inclusive=True)
    assert result["mAP_by_threshold"] | {"average": result["mAP"]} == pytest.approx(
        official["full"]["MR-mAP"], abs=0.01
    )
    for length, scores in (result["by_length"] | {"full": result}).items():
        theirs = [official[length]["MR-mAP"]["average"], *(official[length]["MR-R1"][iou] for iou in ("0.5", "0.7"))]
        assert [scores[name] for name in ("mAP", "R@1,IoU=0.5", "R@1,IoU=0.7")] == pytest.approx(theirs, abs=0.01)
    assert result["notes"] == []


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        ("tvr_val.jsonl", 300, (16.48, 33.87)),
        ("didemo_test.json", 300, (20, 25)),
        ("ego4d_nlq_val.json", 236, (28.60389, 29.013)),
        ("epic_100_validation.csv", 300, (0, 1.89)),
    ],
)
def test_other_benchmarks_need_no_flag_and_raise_no_doubt(real_data, name, count, first):
    read = read_annotations(real_data / "samples" / name)
    assert (len(read.queries), read.queries[0].windows[0]) == (count, first)
    assert all("It is read as" in note for note in read.notes)
