"""What the training labels tell about footage: how long moments last, how much to see at once, and what a cut is."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Float

from caem_jax.batch import Footage
from caem_jax.readers.annotations import Query
from caem_jax.readers.features import unit_rows

Rows = Float[np.ndarray, "rows width"]

MOMENTS_PER_WINDOW = 10
GROWTH = 3  # from one size of window to the next
LEAST_SPREAD = 0.4
MOST_LABELS = 4000  # whose footage is read
_LOOKS = (0, 1, 3, 7)  # rows away from a boundary


def jumps(rows: Rows, looks: Sequence[int] = _LOOKS) -> Float[np.ndarray, " boundaries"]:
    """Between each row and the next: 1 less the best cosine across. So footage that soon returns makes no jump."""
    reach = max(looks)
    padded = np.pad(unit_rows(rows), ((reach, reach), (0, 0)), "edge")
    count = len(rows) - 1
    before = [padded[reach - look :][:count] for look in looks]
    after = [padded[reach + 1 + look :][:count] for look in looks]
    return 1 - np.max([np.einsum("td,td->t", early, late) for early in before for late in after], axis=0)


def labelled_rows(queries: Sequence[Query], read: Callable[[str], Rows]) -> Iterator[tuple[Query, Rows, slice]]:
    """An even sample of the queries, each with its video's unit rows and those of its first moment."""
    held = None
    for query in sorted(queries, key=lambda query: query.video)[:: -(-len(queries) // MOST_LABELS)]:
        if query.video != held:
            rows = unit_rows(read(query.video))
            held = query.video
        start, end = np.array(query.windows[0]) / query.duration * len(rows)
        first = min(int(start), len(rows) - 1)
        yield query, rows, slice(first, max(int(np.ceil(end)), first + 1))


def moment_lengths(queries: Sequence[Query]) -> Footage:
    """For a model that sees videos whole."""
    lengths = np.array([end - start for query in queries for start, end in query.windows])
    spread = max(float(np.log(lengths).std()), LEAST_SPREAD)
    return Footage(float(np.median(lengths)), spread, float(lengths.max()))


def measure(queries: Sequence[Query], read: Callable[[str], Rows], tokens: int) -> Footage:
    """For a model that sees windows of so many `tokens`."""
    lengths = moment_lengths(queries)
    row_seconds = []
    lasting = []
    sudden = []
    for query, rows, moment in labelled_rows(queries, read):
        margin = (moment.stop - moment.start) // 4 + 1
        first = max(moment.start - margin, 0)
        around = rows[first : moment.stop + margin]
        row_seconds.append(query.duration / len(rows))
        lasting.append(jumps(around).max(initial=0))
        sudden.append(jumps(around, looks=(0,)).max(initial=0))
    window = max(MOMENTS_PER_WINDOW * lengths.moment_seconds, tokens * float(np.median(row_seconds)))
    # Hardly any moment has such a jump, and it is well above the one with which a usual moment begins or ends.
    cut = max(np.quantile(lasting, 0.95), 1.25 * np.median(sudden), 0.01)
    return lengths._replace(window=min(window, max(query.duration for query in queries)), cut=float(cut))


def window_sizes(footage: Footage) -> list[float]:
    """In seconds. Windows overlap by half, so one of the last size holds the longest moment whole, wherever it lies."""
    sizes = [footage.window]
    while sizes[-1] < 2 * footage.longest_moment:
        sizes.append(GROWTH * sizes[-1])
    return sizes
