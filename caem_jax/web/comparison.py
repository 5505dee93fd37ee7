"""Says whether a trained model beats zero-shot, or that there are too few labels to tell."""

from collections.abc import Sequence
from typing import Any

from caem_jax import metrics
from caem_jax.metrics import PerQuery
from caem_jax.readers.annotations import Query
from caem_jax.web.schemas import Comparison, Score, Scores

DECIDING = "mIoU"
# With fewer videos, resampling them gives intervals that are far too narrow.
FEWEST_VIDEOS, FEWEST_LABELS = 8, 20
FEWEST_FOR_INTERVAL = 3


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
