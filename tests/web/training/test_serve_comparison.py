import numpy as np
import pytest

from caem_jax.readers.annotations import Query

pytest.importorskip("fastapi", reason="needs the web extra")

from caem_jax.api.page_trainer import compare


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
