"""How much of a folder its rows cover so far, and which of the missing rows a search needs first."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from caem_jax.search import SPARSE_SECONDS
from caem_jax.search.index.encoding import VideoJob
from caem_jax.search.index.ready import ReadyVideo
from caem_jax.search.index.summaries import stretches

LEADING = 5  # how many of the best moments have their ends filled in


class Coverage(NamedTuple):
    """What a search sees while a folder is being indexed.

    Attributes:
        videos: How many videos can be searched.
        waiting: How many more the folder holds that have no rows yet.
        encoded: The share of the searchable videos' frames that are encoded, from 0 to 1.
    """

    videos: int
    waiting: int
    encoded: float

    def remark(self) -> str:
        """A sentence to stand beside results, or "" if they cover everything."""
        if not self.waiting and self.encoded == 1:
            return ""
        if not self.videos:
            return f"These results cover 0 of {self.waiting:,} videos, since none has had its first pass yet."
        return (
            f"These results cover {self.videos:,} of {self.videos + self.waiting:,} videos, and "
            f"{math.floor(100 * self.encoded)}% of those videos' frames. A short event may still be missed."
        )


def encoded_share(videos: Sequence[ReadyVideo]) -> float:
    contents = [video.content for video in videos]
    missing = sum(each.duration * (1 - each.draft.encoded_share) for each in contents if each.draft)
    return 1 - missing / (sum(each.duration for each in contents) or 1)


def job_of(video: ReadyVideo) -> VideoJob:
    return VideoJob(video.video.path, video.file, video.stamp, video.checksum, video.video.duration)


def missing_at_ends(moments: Iterable[tuple[ReadyVideo, float, float]], rate: float) -> dict[VideoJob, list[int]]:
    """The rows that could move the start or the end of these moments, and are not yet of their own frames."""
    places: dict[str, list[tuple[int, int]]] = {}
    videos = {}
    for video, *ends in moments:
        videos[video.checksum] = video
        near = [(math.floor((end - SPARSE_SECONDS) * rate), math.ceil((end + SPARSE_SECONDS) * rate)) for end in ends]
        places.setdefault(video.checksum, []).extend(near)
    missing = {}
    for checksum, video in videos.items():
        if draft := video.content.draft:
            rows = [number for ends in stretches(places[checksum], draft.count) for number in range(*ends)]
            if inexact := list(itertools.compress(rows, ~draft.is_exact[rows])):
                missing[job_of(video)] = inexact
    return missing
