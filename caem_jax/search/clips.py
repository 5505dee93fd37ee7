"""Writes a search's results as a folder of clips, which other searches and the user's own files may share."""

import os
import posixpath
import re
from collections.abc import Sequence

from tqdm import tqdm

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.search.library import Match, VideoLibrary
from caem_jax.search.results import Answers
from caem_jax.storage.outputs import Kind
from caem_jax.video import cut

_COMMENT = "Cut by caem search"
CLIP = Kind("a clip", lambda path: cut.comment_of(path).startswith(_COMMENT))


def clip_name(query: str, place: int | None, match: Match) -> str:
    """A file name that any system takes, and that sorts by query and then by place."""
    video = _plain(posixpath.splitext(posixpath.basename(match.video))[0])
    rank = f"{place:02}_" if place else ""
    return f"{_plain(query)}_{rank}{video}_{match.start:.1f}-{match.end:.1f}s.mp4"


def _plain(text: str) -> str:
    return "-".join(re.findall(r"\w+", text)).encode()[:60].decode(errors="ignore")


def in_the_way(folder: files.Path, queries: Sequence[str]) -> list[files.Path]:
    """The files with a name that a clip of these queries could get."""
    if folder.exists() and not folder.is_dir():
        raise CaemError(f"{folder} is a file. Give a folder as --clips.")
    pattern = re.compile(rf"({'|'.join(map(_plain, queries))})_\d\d+_.*_[\d.]+-[\d.]+s\.mp4")
    return [path for path in folder.glob("*.mp4") if pattern.fullmatch(path.name)]


def write_clips(library: VideoLibrary, answers: Answers, folder: files.Path) -> int:
    """Returns how many it wrote. Clips that an earlier search of this folder for the same query wrote are removed."""
    comments = {query: f"{_COMMENT} {files.digest([os.fspath(library.folder), query])}" for query in answers}
    named = {
        folder / clip_name(query, place, match): (match, comments[query])
        for query, matches in answers.items()
        for place, match in enumerate(matches, 1)
    }
    for path, (match, comment) in tqdm(named.items(), "Cutting clips", delay=1, disable=None, leave=False):
        cut.write_clip(library.file(match.video), path, match.start, match.end, comment=comment)
    for path in in_the_way(folder, list(answers)):
        if path not in named and CLIP.wrote(path) and cut.comment_of(path) in comments.values():
            path.unlink()
    return len(named)
