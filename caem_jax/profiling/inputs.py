"""What the measuring commands share: reading labels for the videos at hand, and telling of a user's mistake."""

import logging
import sys
from collections.abc import Callable, Collection, Mapping

from caem_jax.errors import CaemError, some_of
from caem_jax.readers.annotations import Query, read_annotations
from caem_jax.readers.fields import VideoIds

logger = logging.getLogger(__name__)
FIELDS = "Where each value lies in the annotations, as for `caem score`."


def queries_on(
    videos: Collection[str], path: str, fields: str, durations: Callable[[], Mapping[str, float]] = dict
) -> list[Query]:
    """The file's queries on these videos, under the names that those have here."""
    ids = VideoIds(videos, path, strict=True)
    annotations = read_annotations(path, fields=fields, more_durations=durations)
    queries = [query._replace(video=name) for query in annotations.queries if (name := ids.find(query.video))]
    if not queries:
        raise CaemError(f"No query of {path} is on these videos ({some_of(videos, 3)}). Give their own annotations.")
    if left_out := len(annotations.queries) + len(annotations.dropped) - len(queries):
        logger.warning("%s: left out %d that are on other videos, or cannot be used.", path, left_out)
    return queries


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except CaemError as error:
        logger.error("%s", error)
        sys.exit(error.exit_status)
