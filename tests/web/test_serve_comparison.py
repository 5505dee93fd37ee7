import h5py
import numpy as np
import pytest
from helpers import read_json

from caem_jax.readers.annotations import Query
from caem_jax.search.extraction import new_feature_file

pytest.importorskip("fastapi", reason="needs the web extra")

from caem_jax.web.models import compare
from caem_jax.web.trainer import write_excerpts


def compared(gains, each=3):
    """Zero-shot overlaps each label by 40%, and the trained model gains so much on each label of a video."""
    queries = [Query(0, f"video {n}", "x", 9, ((1, 2),)) for n in range(len(gains)) for _ in range(each)]
    overlaps = 40.0 + np.repeat(gains, each), np.full(len(queries), 40.0)
    return compare(*({"mIoU": iou, "R@1,IoU=0.5": 100.0 * (iou > 50)} for iou in overlaps), queries, queries)


@pytest.mark.parametrize(
    "gains, each, verdict",
    [
        ([10, 20] * 4, 3, "better"),
        ([-10, -20] * 4, 3, "worse"),
        ([-10, 12] * 4, 3, "no clear difference"),
        ([0] * 8, 3, "no clear difference"),
        ([0] * 7 + [50], 100, "no clear difference"),  # One video is one piece of evidence, whatever its labels.
        ([20] * 7, 10, "too few"),
        ([20] * 19, 1, "too few"),
    ],
)
def test_the_verdict(gains, each, verdict):
    assert compared(gains, each).verdict == verdict


def test_the_scores_and_their_intervals():
    overlap, recall = compared([10, 20] * 4).scores
    assert (overlap.zero_shot.value, overlap.trained.value, overlap.difference.value) == (40, 55, 15)
    assert (recall.zero_shot.value, recall.trained.value) == (0, 50)
    # Of 8 videos drawn, between 1 and 7 gain 20 in 95% of the draws.
    assert overlap.difference.interval == pytest.approx([11.25, 18.75], abs=1.25)
    assert compared([10, 20]).scores[0].difference.interval is None


@pytest.mark.parametrize("rate", [0.5, 1, 4])
def test_an_excerpt_holds_its_label_at_a_varying_place(rate, tmp_path):
    windows = [(0, 3), (595.5, 600), *((start + 0.3, start + 4) for start in range(50, 500, 40)), (100, 400)]
    queries = [Query(n, "long", "x", 600, (window,)) for n, window in enumerate(windows)]
    with new_feature_file(tmp_path / "whole.h5", {"rows_per_second": rate}) as whole:
        whole["long"] = np.arange(600 * rate)[:, None] / rate  # Each row holds its time.
        whole["short"] = whole["long"][: int(20 * rate)]
        splits = {"train": queries, "val": [Query(0, "short", "x", 20, ((5, 9),))]}
        write_excerpts(splits, whole, tmp_path / "a.json", tmp_path / "f.h5")
    *rows, short = read_json(tmp_path / "a.json")
    assert (short["start"], short["end"], short["duration"], short["split"]) == (5, 9, 20, "val")
    with h5py.File(tmp_path / "f.h5") as file:
        assert all(len(file[row["video"]]) / rate == row["duration"] <= 64 for row in rows)
        moments = [file[row["video"]][0, 0] + (row["start"], row["end"]) for row in rows]
    np.testing.assert_allclose(moments[:-1], windows[:-1])
    assert moments[-1][0] == 100 and rows[-1]["end"] == rows[-1]["duration"], "a very long label is cut"
    assert np.std([row["start"] / row["duration"] for row in rows[2:-1]]) > 0.15
