"""The process that trains `:aligned` on the labels, and scores it beside zero-shot on held-out videos.

`web.training.job.TrainingJob` starts it with a folder that holds the labels and the features.
Each line that it prints is a `schemas.Training`.
"""

import os
import shutil
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from etils import epy

from caem_jax import devices, files, metrics
from caem_jax.api.training import train as train_model
from caem_jax.config.loading import load_config
from caem_jax.data.splits import carve
from caem_jax.errors import CaemError
from caem_jax.inference.grounder import Grounder
from caem_jax.inference.zero_shot import ZeroShot
from caem_jax.readers.annotations import Query, read_annotations
from caem_jax.readers.features import Features
from caem_jax.readers.predictions import truth_lines
from caem_jax.training.logs import LogRow
from caem_jax.web.schemas import ComparedMetric, ModelComparison, Score, Training, message_of
from caem_jax.web.training.job import FEATURES, LABELS
from caem_jax.web.training.models import COMPARISON, FEWEST_LABELS, FEWEST_VIDEOS, FORMAT_VERSION, RUN, TEST_SHARE

DECIDING = "mIoU"
FEWEST_FOR_INTERVAL = 3  # videos
VAL_SHARE = 0.2  # of the videos that are not held out


def improve(folder: files.Path, report: Callable[[Training], object]) -> None:
    with Features([folder / FEATURES]) as features:
        made_by = features.extractor or {}
        every = read_annotations(folder / LABELS, more_durations=features.durations, unit="seconds").queries
        rest, test = carve(every, TEST_SHARE, "test")
        train, val = carve(rest, VAL_SHARE, "val")
        annotations = folder / "splits.jsonl"
        splits = {"train": train, "val": val, "test": test}
        lines = [line | {"split": split} for split, queries in splits.items() for line in truth_lines(queries)]
        files.write_json_lines(annotations, lines)
        data = {"data.annotations": annotations, "data.features": folder / FEATURES, "data.unit": "seconds"}
        data["data.text_encoder"] = made_by["model"]
        config = load_config("custom:small,aligned", {name: str(value) for name, value in data.items()})
        epochs = config["train.epochs"]

        def on_row(row: LogRow) -> None:
            message = f"Training: {int(row.epoch)} of {epochs} epochs"
            report(Training(state="running", message=message, fraction=row.epoch / epochs))

        report(Training(state="running", message=f"Encoding the sentences of {len(every):,} labels"))
        train_model(config, folder / RUN, callbacks=[on_row])
        report(Training(state="running", message="Comparing with zero-shot on the held-out videos", fraction=1))
        trained = _scores(Grounder.load(folder / RUN), features, test)
        zero_shot = _scores(ZeroShot(made_by["model"], revision=made_by["revision"]), features, test)
        comparison = compare(trained, zero_shot, test, every)
    shutil.rmtree(folder / "prepared", ignore_errors=True)
    files.write_json(folder / COMPARISON, {"format_version": FORMAT_VERSION, **comparison.model_dump()})


def _scores(system: Grounder | ZeroShot, features: Features, test: Sequence[Query]) -> metrics.PerQuery:
    """Each label is looked for in its whole video."""
    best: dict[Query, list[tuple[float, float]]] = {}
    for video, own in epy.groupby(test, key=lambda query: query.video).items():
        found = system.ground_many(features.read(video), [query.sentence for query in own], own[0].duration, 1)
        best |= {query: [moments[0][:2]] for query, moments in zip(own, found, strict=True)}
    # Where a sentence is labelled twice in a video, either moment is a right answer.
    windows = epy.groupby(test, key=lambda query: (query.video, query.sentence), value=lambda query: query.windows[0])
    truths = [windows[query.video, query.sentence] for query in test]
    return metrics.score_queries(np.array([best[q] for q in test]), truths, np.array([q.duration for q in test]))


def compare(
    trained: metrics.PerQuery, zero_shot: metrics.PerQuery, held_out: Sequence[Query], every: Sequence[Query]
) -> ModelComparison:
    """Both systems' scores are those of the queries `held_out`, which are among `every`."""
    videos = [query.video for query in held_out]
    count = len(set(videos))

    def summary(scores: metrics.PerQuery, *less: metrics.PerQuery) -> dict[str, Score]:
        found = metrics.bootstrap([scores], videos, less)
        intervals = found.intervals if count >= FEWEST_FOR_INTERVAL else {}
        return {name: Score(value=value, interval=intervals.get(name)) for name, value in found.means.items()}

    ours, theirs, difference = summary(trained), summary(zero_shot), summary(trained, zero_shot)
    return ModelComparison(
        labels=len(every),
        videos=len({query.video for query in every}),
        held_out_labels=len(held_out),
        held_out_videos=count,
        scores=[
            ComparedMetric(metric=name, zero_shot=theirs[name], trained=ours[name], difference=difference[name])
            for name in (DECIDING, metrics.HEADLINE)
        ],
        **_verdict(difference[DECIDING], len(held_out), count),
    )


def _verdict(difference: Score, labels: int, videos: int) -> dict[str, Any]:
    if difference.interval is None or labels < FEWEST_LABELS or videos < FEWEST_VIDEOS:
        verdict = "too few"
        explanation = (
            f"There are too few labels to tell which is better. That takes at least {FEWEST_LABELS} held-out labels "
            f"in {FEWEST_VIDEOS} videos. Label moments in more videos, and train again."
        )
    elif difference.interval[0] > metrics.TIE:
        verdict = "better"
        explanation = "This model does better than zero-shot on the held-out videos."
    elif difference.interval[1] < -metrics.TIE:
        verdict = "worse"
        explanation = "This model does worse than zero-shot on the held-out videos."
    else:
        verdict = "no clear difference"
        explanation = (
            "There is no clear difference from zero-shot, since its interval includes 0. More labels may show one."
        )
    return {"verdict": verdict, "explanation": explanation}


def _end_with_the_server() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


def main(folder: str) -> int:
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    os.environ["TFDS_DATA_DIR"] = os.path.join(folder, "prepared")
    devices.configure_jax()

    def report(news: Training) -> None:
        print(news.model_dump_json(), flush=True)

    try:
        improve(files.absolute(folder), report)
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, CaemError | OSError):
            report(Training(state="failed", message=message_of(error)))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
