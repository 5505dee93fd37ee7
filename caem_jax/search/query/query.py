"""What a search is asked, and the way from that to ranked moments, which the picture and speech share."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.encoders.queries import EncodedQuery, QueryReader
from caem_jax.errors import CaemError, quoted
from caem_jax.inference.moments import LengthHint, MatchScale
from caem_jax.search import SOURCES
from caem_jax.search.index.store import IndexStore
from caem_jax.search.index.summaries import Searchable
from caem_jax.search.query import ranking, reranking
from caem_jax.search.query.ranking import ScoredSpan

if TYPE_CHECKING:
    from caem_jax.inference.grounder import Grounder

_LONGEST_HINT = 10**6  # seconds

Direction = Float[np.ndarray, " width"]


class Example(NamedTuple):
    """A look to search for, in place of a sentence. `VideoLibrary.picture` and `VideoLibrary.moment` make one.

    Attributes:
        direction: Its row, at unit length.
        origin: The video's id, start and end of the moment that it was taken from, which the results leave out.
    """

    direction: Direction
    origin: tuple[str, float, float] | None = None


@dataclasses.dataclass(frozen=True)
class SearchOptions:
    """The arguments of `VideoLibrary.search` that shape its list."""

    top_k: int
    per_video: int | None
    length: float | None
    all: bool

    def __post_init__(self) -> None:
        has_length = self.length is None or 0.001 <= self.length <= _LONGEST_HINT
        if self.top_k < 1 or (self.per_video is not None and self.per_video < 1) or not has_length:
            raise CaemError(
                f"Give a top_k and a per_video of 1 or more, and a length from 0.001 to {_LONGEST_HINT:,} seconds."
            )

    def listed(self, spans: Sequence[ScoredSpan], videos: int, scale: MatchScale) -> list[ScoredSpan]:
        if self.all:
            return ranking.best_first(span for span in spans if scale.is_confident(span.score))
        return ranking.shortlist(spans, self.top_k, self.per_video, videos, scale)


def sources(in_: str | None) -> Sequence[str]:
    if in_ is not None and in_ not in SOURCES:
        raise CaemError(f"Search in {' or '.join(SOURCES)}, not in {quoted(in_)}.")
    return [in_] if in_ else SOURCES


def moments(
    videos: Sequence[Searchable],
    query: EncodedQuery,
    rate: float,
    scale: MatchScale,
    options: SearchOptions,
    is_there: Callable[[int], bool],
    trained: "tuple[Grounder, str] | None" = None,
) -> list[ScoredSpan]:
    """The list of one source, best first. `trained` is a model with the sentence to ask it."""
    scan = ranking.SummaryScan(videos, query, rate, scale, LengthHint(options.length), is_there)
    count = max(2 * options.top_k, reranking.FEWEST_CANDIDATES) if trained else options.top_k
    spans = scan.matches() if options.all else scan.best(count, options.per_video)
    if not trained:
        return spans
    placed = reranking.ask_model(*trained, videos, spans, rate)
    return options.listed(reranking.combined(placed, spans, scale), len(videos), scale)


class QueryEncoder:
    """Encodes sentences for the rows of one store, and remembers the latest."""

    def __init__(self, reader: QueryReader, store: IndexStore) -> None:
        self._reader = reader
        self._store = store
        self.one = functools.lru_cache(maxsize=256)(lambda query: self._ready.read([query])[0])

    def many(self, queries: Sequence[str]) -> list[EncodedQuery]:
        return [self.one(queries[0])] if len(queries) == 1 else self._ready.read(queries)

    @functools.cached_property
    def _ready(self) -> QueryReader:
        """Its generic vector is kept in the index, since that takes longer to compute than a whole search."""
        directions = self._reader.directions
        name = f"generic {files.digest(self._reader.generic_sentences)}"
        if kept := self._store.note(name):
            directions.generic_vector = np.frombuffer(kept, "<f4")
        else:
            self._store.keep_note(name, directions.generic_vector.astype("<f4").tobytes())
        return self._reader
