"""Measures how often a search over many videos finds the labelled video and moment.

    python -m caem_jax.profiling.search_recall --features=FILE --encoder=NAME ANNOTATIONS...
    python -m caem_jax.profiling.search_recall --videos=FOLDER ANNOTATIONS...

Every video is searched for every query whose own video is among them. With --speech, the videos' subtitles are
searched too, and so is each query's own video alone.
"""

import argparse
from collections.abc import Iterable, Sequence

import numpy as np

from caem_jax.encoders.loading import load_text_encoder
from caem_jax.encoders.protocols import SentenceEncoder
from caem_jax.encoders.queries import EncodedQuery, QueryReader
from caem_jax.errors import aligned
from caem_jax.inference.moments import MatchScale
from caem_jax.profiling import inputs
from caem_jax.readers.annotations import Query
from caem_jax.readers.features import Features, unit_rows
from caem_jax.search.index.extraction import video_ids
from caem_jax.search.index.summaries import InMemoryVideo, mean_row
from caem_jax.search.library import VideoLibrary
from caem_jax.search.query.ranking import SummaryScan, usual_scale
from caem_jax.spans import span_iou

RANKS = (1, 10, 100)
WINDOW_SECONDS = 8.0
Found = list[tuple[int, float, float]]


def best_frames(videos: Sequence[InMemoryVideo], sentences: np.ndarray, rate: float) -> Iterable[Found]:
    """The plain search: videos in the order of their best frames, each with a fixed window there."""
    firsts = np.cumsum([0, *(len(video.rows) for video in videos)])
    rows = unit_rows(np.concatenate([video.rows for video in videos]))
    length = WINDOW_SECONDS
    for sentence in sentences:
        curve = rows @ sentence
        found = []
        for number in np.argsort(-np.maximum.reduceat(curve, firsts[:-1]))[: RANKS[-1]].tolist():
            middle = (curve[firsts[number] : firsts[number + 1]].argmax() + 0.5) / rate
            start = max(min(middle - length / 2, videos[number].duration - length), 0)
            found.append((number, start, min(start + length, videos[number].duration)))
        yield found


def indexed(library: VideoLibrary, quick: bool = False) -> tuple[dict[str, np.ndarray], SentenceEncoder]:
    """Each video's rows after an update, by the name that annotations give it, and their text encoder."""
    library.update(quick=quick)
    paths = video_ids(video.path for video in library.videos())
    encoder = load_text_encoder(library.extractor["model"], library.extractor["revision"])
    return {name: library.rows(path) for name, path in paths.items()}, encoder


def searched(
    videos: Sequence[InMemoryVideo], queries: Sequence[EncodedQuery], rate: float, top_k: int
) -> Iterable[Found]:
    means = [mean_row(video.summary) for video in videos]
    seconds = sum(video.duration for video in videos)
    for query in queries:
        scale = usual_scale(means, query.direction) if query.level is None else MatchScale.of(query, seconds)
        yield [span[:3] for span in SummaryScan(videos, query, rate, scale).best(top_k)]


def with_speech(
    library: VideoLibrary, queries: Sequence[Query], top_k: int, alone: bool = False, in_: str | None = None
) -> Iterable[Found]:
    paths = video_ids(video.path for video in library.videos())
    numbers = {path: number for number, path in enumerate(paths.values())}
    for query in queries:
        matches = library.search(query.sentence, top_k, in_=in_, include=paths[query.video] if alone else None)
        yield [(numbers[match.video], match.start, match.end) for match in matches]


def kept_beside_speech(library: VideoLibrary, queries: Sequence[Query], top_k: int) -> str:
    kept = []
    for query in queries:
        both = library.search(query.sentence, top_k)
        alone = library.search(query.sentence, top_k, in_="picture")
        kept += [match == other for match, other in zip(alone, both, strict=False) if match.confident]
    return f"Beside speech, {sum(kept)} of the picture's {len(kept)} matches keep their places."


def recalls(
    answers: Iterable[Found], queries: Sequence[Query], names: Sequence[str], ranks: Sequence[int]
) -> list[float]:
    """The percentage of queries with the right video among the first k results, then with a moment of IoU 0.5."""
    hits = np.zeros((len(queries), 2, RANKS[-1]), bool)
    for number, (found, query) in enumerate(zip(answers, queries, strict=True)):
        for place, (video, *span) in enumerate(found):
            if names[video] == query.video:
                hits[number, :, place] = True, span_iou(np.array([span]), np.array(query.windows)).max() >= 0.5
    return [100 * hits[:, kind, :rank].any(axis=1).mean() for kind in range(2) for rank in ranks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("annotations", nargs="+")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--features", help="Rows that share a space with --encoder.")
    source.add_argument("--videos", help="A folder to index, as `caem search` does.")
    parser.add_argument("--encoder")
    parser.add_argument("--fields", default="", help=inputs.FIELDS)
    parser.add_argument("--fps", type=float, default=1.0)
    parser.add_argument("--skip_still", action="store_true")
    parser.add_argument("--speech", action="store_true")
    parser.add_argument("--quick", action="store_true", help="Search the first pass, unless the index has more.")
    parser.add_argument("--top_k", type=int, choices=RANKS, default=RANKS[-1], help="The length of a search's list.")
    args = parser.parse_args()
    if args.speech and not args.videos:
        parser.error("--speech needs --videos.")
    ranks = [rank for rank in RANKS if rank <= args.top_k]

    if args.videos:
        library = VideoLibrary(args.videos, encoder=args.encoder, fps=args.fps, skip_still=args.skip_still)
        rows, encoder = indexed(library, args.quick)
        print(f"{library.coverage().encoded:.1%} of the frames are encoded.")
    else:
        with Features([args.features]) as features:
            rows = {name: features.read(name) for name in features.videos}
        encoder = load_text_encoder(args.encoder)
    videos = [InMemoryVideo.of(own, len(own) / args.fps, args.fps) for own in rows.values()]
    table = [["queries", "search", "n", *(f"{kind}@{rank}" for kind in ("video", "moment") for rank in ranks)]]
    reader = QueryReader(encoder)
    for path in args.annotations:
        queries = inputs.queries_on(rows, path, args.fields)
        if args.speech:
            print(kept_beside_speech(library, queries, args.top_k))
            methods = {
                "caem search": with_speech(library, queries, args.top_k),
                "speech alone": with_speech(library, queries, args.top_k, in_="speech"),
                "in its own video": with_speech(library, queries, args.top_k, alone=True),
            }
        else:
            sentences = [query.sentence for query in queries]
            methods = {
                "best frame": best_frames(videos, encoder.encode(sentences).sentence, args.fps),
                "caem search": searched(videos, reader.read(sentences), args.fps, args.top_k),
            }
        for method, answers in methods.items():
            scores = recalls(answers, queries, list(rows), ranks)
            table.append([path.rpartition("/")[2], method, str(len(queries)), *(f"{score:.1f}" for score in scores)])
    print(f"{len(videos):,} videos\n{aligned(table, left=2)}")


if __name__ == "__main__":
    inputs.run(main)
