"""The process that trains `:aligned` on the labels, and scores it beside zero-shot on held-out videos.

`training_job.TrainingJob` starts it with a folder that holds the labels and the features, and the encoder's name.
Each line that it prints is a `schemas.Training`.
"""

import collections
import json
import math
import os
import posixpath
import shutil
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence

import h5py
import numpy as np

from caem_jax import devices, files, metrics
from caem_jax.api.training import train as train_model
from caem_jax.config.loading import load_config
from caem_jax.data.splits import carve
from caem_jax.encoders.loading import load_text_encoder
from caem_jax.errors import CaemError
from caem_jax.inference.grounder import Grounder
from caem_jax.readers.annotations import Query
from caem_jax.search import ranking
from caem_jax.search.extraction import new_feature_file
from caem_jax.search.ranking import directions, generic_vector
from caem_jax.training.logs import LogRow
from caem_jax.web.models import COMPARISON, FORMAT_VERSION, RUN, TEST_SHARE, compare
from caem_jax.web.schemas import Training, message_of
from caem_jax.web.training_job import FEATURES, LABELS

_TYPICAL_MOMENTS, _FEWEST_ROWS = 6, 32  # in an excerpt


def typical_seconds(queries: Sequence[Query]) -> float:
    return float(np.median([end - start for query in queries for start, end in query.windows]))


def write_excerpts(
    splits: Mapping[str, Sequence[Query]], whole: h5py.File, annotations: files.Path, features: files.Path
) -> None:
    """Writes the data of a run. Each label lies at a random place in its excerpt, and a short video stays whole."""
    extractor = json.loads(whole.attrs["caem_extractor"])
    rate = extractor["rows_per_second"]
    random = np.random.default_rng(0)
    table = []
    size = max(math.ceil(_TYPICAL_MOMENTS * typical_seconds(splits["train"]) * rate), _FEWEST_ROWS)
    with new_feature_file(features, extractor) as file:
        for split, queries in splits.items():
            for query in queries:
                rows = whole[query.video]
                (start, end) = query.windows[0]
                spare = max(size - (end - start) * rate - 1, 0)
                first = max(min(math.ceil(start * rate - 1 - random.uniform(0, spare)), len(rows) - size), 0)
                offset = first / rate
                duration = query.duration - offset if first + size >= len(rows) else size / rate
                name = f"{files.digest(query.video)}_{first}"
                if name not in file:
                    file[name] = rows[first : first + size]
                moment = {"start": start - offset, "end": min(end - offset, duration)}
                table.append({"video": name, "query": query.sentence, "duration": duration, "split": split} | moment)
    files.write_json(annotations, table)


VAL_SHARE = 0.2  # of the videos that are not held out
_CANDIDATES = 3  # as many as one video has in a search


def improve(folder: files.Path, encoder: str, report: Callable[[Training], object]) -> None:
    with h5py.File(os.fspath(folder / FEATURES), "r") as whole:
        every = _queries(folder / LABELS, whole)
        rest, test = carve(every, TEST_SHARE, "test")
        train, val = carve(rest, VAL_SHARE, "val")
        annotations = folder / "excerpts.json"
        features = folder / "excerpts.hdf5"
        write_excerpts({"train": train, "val": val, "test": test}, whole, annotations, features)
        data = {"data.annotations": str(annotations), "data.features": str(features), "data.text_encoder": encoder}
        config = load_config("custom:small,aligned", data | {"model.moment_seconds": typical_seconds(train)})
        epochs = config["train.epochs"]

        def on_row(row: LogRow) -> None:
            message = f"Training: {int(row.epoch)} of {epochs} epochs"
            report(Training(state="running", message=message, fraction=row.epoch / epochs))

        report(Training(state="running", message=f"Encoding the sentences of {len(every):,} labels"))
        train_model(config, folder / RUN, callbacks=[on_row])
        report(Training(state="running", message="Comparing with zero-shot on the held-out videos", fraction=1))
        comparison = compare(*_scores(Grounder.load(folder / RUN), whole, test), test, every)
    (folder / FEATURES).unlink()
    shutil.rmtree(folder / "prepared", ignore_errors=True)
    files.write_json(folder / COMPARISON, {"format_version": FORMAT_VERSION, **comparison.model_dump()})


def _queries(labels: files.Path, whole: h5py.File) -> list[Query]:
    queries = []
    for number, row in enumerate(json.loads(labels.read_bytes())):
        video = posixpath.splitext(row["video"])[0]
        duration = float(whole[video].attrs["duration"])
        window = (max(row["start"], 0), min(row["end"], duration))
        queries.append(Query(number, video, row["query"], duration, (window,)))
    return queries


def _scores(model: Grounder, whole: h5py.File, test: Sequence[Query]) -> tuple[metrics.PerQuery, metrics.PerQuery]:
    """Of the model and of zero-shot, each as a search of the label's whole video answers."""
    extractor = json.loads(whole.attrs["caem_extractor"])
    rate = extractor["rows_per_second"]
    text = load_text_encoder(extractor["model"], extractor["revision"])
    vectors = directions(text, [query.sentence for query in test], generic_vector(text))
    # Where a sentence is labelled twice in a video, either moment is a right answer.
    windows: dict[tuple[str, str], list[tuple[float, float]]] = collections.defaultdict(list)
    for query in test:
        windows[query.video, query.sentence] += query.windows
    best = np.empty((2, len(test), 1, 2))
    for number, (query, direction) in enumerate(zip(test, vectors, strict=True)):
        video = [ranking.HeldVideo.of(whole[query.video][()], query.duration, rate)]
        plain = ranking.rank(video, direction, rate, _CANDIDATES, per_video=_CANDIDATES)
        trained = ranking.rerank(model, query.sentence, direction, video, plain, rate, _CANDIDATES)
        best[:, number, 0] = [(spans[0].start, spans[0].end) for spans in (trained, plain)]
    truths = [windows[q.video, q.sentence] for q in test]
    durations = np.array([q.duration for q in test])
    return metrics.score_queries(best[0], truths, durations), metrics.score_queries(best[1], truths, durations)


def _end_with_the_server() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


def main(folder: str, encoder: str) -> int:
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    os.environ["TFDS_DATA_DIR"] = os.path.join(folder, "prepared")
    devices.configure_jax()

    def report(news: Training) -> None:
        print(news.model_dump_json(), flush=True)

    try:
        improve(files.absolute(folder), encoder, report)
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, CaemError | OSError):
            report(Training(state="failed", message=message_of(error)))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
