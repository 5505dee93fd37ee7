"""The process that trains `:aligned` on the labels, and scores it beside zero-shot on held-out videos.

`improving.Improver` starts it with a folder that holds the labels and the features, and the encoder's name. Each line
that it prints is a `schemas.Training`.
"""

import collections
import json
import os
import posixpath
import shutil
import sys
import threading
import traceback
from collections.abc import Callable, Sequence

import h5py
import numpy as np

from caem_jax import api, devices, files, metrics
from caem_jax.config.loading import load_config
from caem_jax.data.splits import carve
from caem_jax.encoders.loading import load_text_encoder
from caem_jax.errors import CaemError
from caem_jax.inference.grounder import Grounder
from caem_jax.readers.annotations import Query
from caem_jax.search import ranking, reranking
from caem_jax.search.queries import directions, generic_vector
from caem_jax.training.callbacks import LogRow
from caem_jax.web import excerpts
from caem_jax.web.comparison import TEST_SHARE, compare
from caem_jax.web.errors import message_of
from caem_jax.web.improving import FEATURES, LABELS
from caem_jax.web.models import COMPARISON, FORMAT_VERSION, RUN
from caem_jax.web.schemas import Training

VAL_SHARE = 0.2  # of the videos that are not held out
_CANDIDATES = 3  # as many as one video has in a search


def improve(folder: files.Path, encoder: str, report: Callable[[Training], object]) -> None:
    with h5py.File(os.fspath(folder / FEATURES), "r") as whole:
        every = _queries(folder / LABELS, whole)
        rest, test = carve(every, TEST_SHARE, "test")
        train, val = carve(rest, VAL_SHARE, "val")
        annotations, features = folder / "excerpts.json", folder / "excerpts.hdf5"
        excerpts.write_excerpts({"train": train, "val": val, "test": test}, whole, annotations, features)
        data = {"data.annotations": str(annotations), "data.features": str(features), "data.text_encoder": encoder}
        config = load_config("custom:small,aligned", data | {"model.moment_seconds": excerpts.typical_seconds(train)})
        epochs = config["train.epochs"]

        def on_row(row: LogRow) -> None:
            message = f"Training: {int(row.epoch)} of {epochs} epochs"
            report(Training(state="running", message=message, fraction=row.epoch / epochs))

        report(Training(state="running", message=f"Encoding the sentences of {len(every):,} labels"))
        api.train(config, folder / RUN, callbacks=[on_row])
        report(Training(state="running", message="Comparing with zero-shot on the held-out videos", fraction=1))
        comparison = compare(*_scores(Grounder.load(folder / RUN), whole, test), test, every)
    (folder / FEATURES).unlink()
    shutil.rmtree(folder / "prepared", ignore_errors=True)
    files.write_json(folder / COMPARISON, {"format_version": FORMAT_VERSION, **comparison.model_dump()})


def _queries(labels: files.Path, whole: h5py.File) -> list[Query]:
    queries = []
    for number, row in enumerate(json.loads(labels.read_bytes())):
        duration = float(whole[video := posixpath.splitext(row["video"])[0]].attrs["duration"])
        window = (max(row["start"], 0), min(row["end"], duration))
        queries.append(Query(number, video, row["query"], duration, (window,)))
    return queries


def _scores(model: Grounder, whole: h5py.File, test: Sequence[Query]) -> tuple[metrics.PerQuery, metrics.PerQuery]:
    """Of the model and of zero-shot, each as a search of the label's whole video answers."""
    extractor = json.loads(whole.attrs["caem_extractor"])
    rate, text = extractor["rows_per_second"], load_text_encoder(extractor["model"], extractor["revision"])
    vectors = directions(text, [query.sentence for query in test], generic_vector(text))
    # Where a sentence is labelled twice in a video, either moment is a right answer.
    windows: dict[tuple[str, str], list[tuple[float, float]]] = collections.defaultdict(list)
    for query in test:
        windows[query.video, query.sentence] += query.windows
    best = np.empty((2, len(test), 1, 2))
    for number, (query, direction) in enumerate(zip(test, vectors, strict=True)):
        video = [ranking.HeldVideo.of(whole[query.video][()], query.duration, rate)]
        plain = ranking.rank(video, direction, rate, _CANDIDATES, per_video=_CANDIDATES)
        trained = reranking.rerank(model, query.sentence, direction, video, plain, rate, _CANDIDATES)
        best[:, number, 0] = [(spans[0].start, spans[0].end) for spans in (trained, plain)]
    truths, durations = [windows[q.video, q.sentence] for q in test], np.array([q.duration for q in test])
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
