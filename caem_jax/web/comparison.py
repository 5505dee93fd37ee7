"""Says whether a trained model beats zero-shot, or that there are too few labels to tell."""

import collections
import math
import posixpath
from collections.abc import Sequence
from typing import Any

from caem_jax import metrics
from caem_jax.data.splits import carve
from caem_jax.metrics import PerQuery
from caem_jax.readers.annotations import Query
from caem_jax.web.errors import counted
from caem_jax.web.footage import Videos
from caem_jax.web.schemas import Comparison, SavedLabel, Score, Scores, Supply

DECIDING = "mIoU"
# With fewer videos, resampling them gives intervals that are far too narrow.
FEWEST_VIDEOS, FEWEST_LABELS = 8, 20
FEWEST_FOR_INTERVAL = 3
FEWEST_TO_TRAIN = 3  # videos: one each to train, to choose the weights, and to score
TEST_SHARE = 0.3  # of the videos


def supply(labels: Sequence[SavedLabel], videos: Videos) -> Supply:
    """Says before training what `compare` would say about too few labels after it."""
    paths = [videos.by_id[label.video_id].path for label in labels if label.video_id and not label.problem]
    queries = [Query(0, posixpath.splitext(path)[0], "", 0, ()) for path in paths]
    count = len({query.video for query in queries})
    held_out = len(carve(queries, TEST_SHARE, "test")[1]) if count > 1 else 0
    more_videos = math.ceil((FEWEST_VIDEOS - 0.5) / TEST_SHARE) - count
    more_labels = math.ceil((FEWEST_LABELS - held_out) / TEST_SHARE)
    needs = [f"labels in {counted(more_videos, 'more video')}"] if more_videos > 0 else []
    needs += [f"about {more_labels} more labels"] if more_labels > 0 else []
    notes = []
    if count < FEWEST_TO_TRAIN:
        notes.append(f"Training needs labels in at least {FEWEST_TO_TRAIN} videos.")
    if needs:
        notes.append(f"To tell whether a model beats zero-shot, you need {', and '.join(needs)}.")
    for problem, number in collections.Counter(label.problem for label in labels if label.problem).items():
        notes.append(f"Left out: {counted(number, 'label')} ({problem}).")
    return Supply(labels=len(paths), videos=count, enough=count >= FEWEST_TO_TRAIN, notes=notes)


def compare(trained: PerQuery, zero_shot: PerQuery, held_out: Sequence[Query], every: Sequence[Query]) -> Comparison:
    """Both systems' scores are those of the queries `held_out`, which are among `every`."""
    videos = [query.video for query in held_out]
    count = len(set(videos))

    def summary(scores: PerQuery) -> dict[str, Score]:
        intervals = metrics.bootstrap(scores, videos) if count >= FEWEST_FOR_INTERVAL else {}
        return {name: Score(value=values.mean(), interval=intervals.get(name)) for name, values in scores.items()}

    ours, theirs, difference = map(summary, (trained, zero_shot, metrics.paired_difference(trained, zero_shot)))
    return Comparison(
        labels=len(every),
        videos=len({query.video for query in every}),
        held_out_labels=len(held_out),
        held_out_videos=count,
        scores=[
            Scores(metric=name, zero_shot=theirs[name], trained=ours[name], difference=difference[name])
            for name in (DECIDING, metrics.HEADLINE)
        ],
        **_verdict(difference[DECIDING], len(held_out), count),
    )


def _verdict(difference: Score, labels: int, videos: int) -> dict[str, Any]:
    if difference.interval is None or labels < FEWEST_LABELS or videos < FEWEST_VIDEOS:
        verdict, explanation = (
            "too few",
            f"There are too few labels to tell which is better. That takes at least {FEWEST_LABELS} held-out labels "
            f"in {FEWEST_VIDEOS} videos. Label moments in more videos, and train again.",
        )
    elif difference.interval[0] > metrics.TIE:
        verdict, explanation = "better", "This model does better than zero-shot on the held-out videos."
    elif difference.interval[1] < -metrics.TIE:
        verdict, explanation = "worse", "This model does worse than zero-shot on the held-out videos."
    else:
        verdict, explanation = (
            "no clear difference",
            "There is no clear difference from zero-shot, since its interval includes 0. More labels may show one.",
        )
    return {"verdict": verdict, "explanation": explanation}
