"""Measures whether a search says truly what is there, in libraries of several sizes.

    python -m caem_jax.profiling.search_verdict --videos=FOLDER TRUE --swapped=FILE --absent=FILE

TRUE has annotations of the videos, such as a table with the columns video and query. In a library with its own video,
a true sentence should be kept: it should have a match. All other queries should be rejected. Without its own video, a
true sentence counts among the "others".
"""

import argparse
import re
import string
from collections.abc import Sequence

import numpy as np

from caem_jax.encoders.queries import EncodedQuery, QueryReader
from caem_jax.errors import aligned
from caem_jax.inference.moments import CONFIDENT, MatchScale
from caem_jax.profiling import inputs
from caem_jax.profiling.search_recall import indexed
from caem_jax.readers.annotations import read_queries
from caem_jax.readers.features import unit_rows
from caem_jax.search.index.summaries import InMemoryVideo
from caem_jax.search.library import VideoLibrary
from caem_jax.search.query.ranking import SummaryScan

SIZES = (1, 10, 100)
NONSENSE = 100


def has_match(videos: Sequence[InMemoryVideo], query: EncodedQuery, scale: MatchScale | None = None) -> bool:
    scale = scale or MatchScale.of(query, sum(video.duration for video in videos))
    return any(span.score >= CONFIDENT for span in SummaryScan(videos, query, 1.0, scale).best(1))


def share_matched(
    videos: dict[str, InMemoryVideo], asked: Sequence[tuple[str, EncodedQuery]], size: int, with_own: bool
) -> float:
    """In percent. Each query, which comes after its own video's name, gets a random library of that size."""
    random = np.random.default_rng(0)
    matched = []
    for own, query in asked:
        others = random.permutation([name for name in videos if name != own]).tolist()
        names = [own, *others] if with_own else others
        matched.append(has_match([videos[name] for name in names[:size]], query))
    return 100 * float(np.mean(matched))


def rewordings(sentence: str) -> list[str]:
    """In another case, with or without a full stop, and with another article or none."""
    bare = re.sub(r"^(an?|the) ", "", sentence, flags=re.IGNORECASE)
    return [sentence.capitalize(), sentence[:-1] if sentence.endswith(".") else f"{sentence}.", bare, f"the {bare}"]


def pictures(videos: dict[str, InMemoryVideo]) -> str:
    """Each video's middle row is the query, for the rest of its own video and for the next one."""
    matched = []
    for video, other in zip(videos.values(), [*videos.values()][1:], strict=False):
        middle = len(video.rows) // 2
        rest = InMemoryVideo.of(np.delete(video.rows, middle, axis=0), video.duration - 1, 1.0)
        query = EncodedQuery(unit_rows(video.rows)[middle])
        matched.append([has_match([each], query, MatchScale.of_example()) for each in (rest, other)])
    return "A frame matches the rest of its video for {:.1%}, and another for {:.1%}.".format(*np.mean(matched, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("true")
    parser.add_argument("--videos", required=True, help="A folder to index, as `caem search` does.")
    parser.add_argument("--swapped", help="Annotations whose sentences have one thing that their videos lack.")
    parser.add_argument("--absent", help="Queries that are in no video, one on each line.")
    parser.add_argument("--fields", default="", help=inputs.FIELDS)
    args = parser.parse_args()
    library = VideoLibrary(args.videos)
    library.require_level()
    rows, encoder = indexed(library)
    videos = {name: InMemoryVideo.of(own, len(own), 1.0) for name, own in rows.items()}
    reader = QueryReader(encoder)

    def labelled(path: str) -> list[tuple[str, str]]:
        return [(query.video, query.sentence) for query in inputs.queries_on(videos, path, args.fields)]

    def encoded(asked: Sequence[tuple[str, str]]) -> list[tuple[str, EncodedQuery]]:
        return list(zip([name for name, _ in asked], reader.read([sentence for _, sentence in asked]), strict=True))

    true = labelled(args.true)
    letters = np.random.default_rng(0).choice(list(string.ascii_lowercase), (NONSENSE, 8))
    kept = encoded(true)
    rejected = {
        "swapped": encoded(labelled(args.swapped)) if args.swapped else [],
        "others": kept,
        "absent": encoded([("", query) for query in read_queries(args.absent)]) if args.absent else [],
        "letters": encoded([("", "".join(each)) for each in letters]),
    }
    rejected = {name: asked for name, asked in rejected.items() if asked}
    print("In percent: the true sentences that are kept, and then each kind of query that is rejected.")
    table = [["videos", f"true ({len(kept)})", *(f"{name} ({len(asked)})" for name, asked in rejected.items())]]
    for size in [*(size for size in SIZES if size < len(videos)), len(videos)]:
        shares = [100 - share_matched(videos, asked, size, name == "swapped") for name, asked in rejected.items()]
        table.append([str(size), *(f"{share:.1f}" for share in (share_matched(videos, kept, size, True), *shares))])
    changed = [
        len({has_match([videos[name]], query) for query in reader.read([sentence, *rewordings(sentence)])}) > 1
        for name, sentence in true
    ]
    print(f"{aligned(table)}\nA rewording changes the verdict for {np.mean(changed):.1%}. {pictures(videos)}")


if __name__ == "__main__":
    inputs.run(main)
