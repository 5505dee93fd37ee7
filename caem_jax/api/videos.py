"""Indexing a folder of videos, searching it once, and extracting its features."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from tqdm import tqdm

from caem_jax import files
from caem_jax.encoders.pretrained import WEIGHT_FILES
from caem_jax.errors import CaemError
from caem_jax.inference.ranking import require_sentences
from caem_jax.search import SPARSE_SECONDS, results
from caem_jax.search.extraction import Extraction, begun_with, extract_videos, find_videos, video_ids
from caem_jax.search.indexing import Indexer, Progress, Update, wait_for_all
from caem_jax.search.library import Match, VideoLibrary
from caem_jax.search.location import open_index
from caem_jax.search.video_files import is_video_name, no_videos, refuse_inside, videos_folder, videos_under
from caem_jax.storage.outputs import FEATURES, claim

logger = logging.getLogger(__name__)

_ROUNDS = 3  # of filling in and searching again, since new rows can move a moment or bring another to the top
_WORTH_TELLING = 60  # seconds of waiting


def search_videos(
    queries: Sequence[str] | str,
    videos: files.PathLike,
    *,
    top_k: int = 10,
    per_video: int | None = None,
    length: float | None = None,
    all: bool = False,
    quick: bool = False,
    clips: files.PathLike | None = None,
    output: files.PathLike | None = None,
    overwrite: bool = False,
    **library: Any,
) -> dict[str, list[Match]]:
    """Indexes a folder and searches it, as `caem search` does. For many searches, keep a `VideoLibrary`.

    Args:
        queries: One sentence, or several.
        videos: The folder.
        top_k: As for `VideoLibrary.search`.
        per_video: Likewise.
        length: Likewise.
        all: Likewise.
        quick: Answers after the sparse first pass, with only the frames around the best moments filled in.
        clips: A folder in which each moment becomes an MP4 file.
        output: A CSV or WebVTT (.vtt) file for the moments.
        overwrite: Whether outputs that caem-jax did not write may be replaced.
        **library: Any other argument of `VideoLibrary`.

    Example:
        found = caem_jax.search_videos("a car turns left", "videos", clips="found")
        print(found["a car turns left"][0])
    """
    queries = [queries] if isinstance(queries, str) else queries
    require_sentences(queries)  # Mistakes are refused before the encoder is downloaded.
    _claim_outputs(queries, videos_folder(videos), output, clips, overwrite)
    opened = VideoLibrary(videos, **library)
    if all:
        opened.require_level()  # before hours of indexing
    update = _update(opened, quick, offer_quick=not quick)
    search = functools.partial(opened.search_many, queries, top_k, per_video=per_video, length=length, all=all)
    found = search()
    for _ in range(_ROUNDS):
        if not sum(map(opened.fill_in, found)):
            break
        found = search()
    if (quick or update.busy) and (remark := opened.coverage().remark()):
        logger.warning("%s", remark)
    answers = dict(zip(queries, found, strict=True))
    if output:
        results.write_results(output, answers)
    if clips:
        written = results.write_clips(opened, answers, files.absolute(clips))
        closest = sum(match.confident is False for matches in found for match in matches)
        remark = f" Of those, {closest} show only what is closest; --all writes matches alone." * bool(closest)
        logger.info("Wrote %d clip%s to %s.%s", written, "s" * (written != 1), clips, remark)
    return answers


def _claim_outputs(
    queries: Sequence[str],
    folder: files.Path,
    output: files.PathLike | None,
    clips: files.PathLike | None,
    overwrite: bool,
) -> None:
    names = videos_under(folder)
    if not names:
        raise no_videos(folder)
    outputs = []
    if output:
        outputs.append((output, results.kind_of(output)))
        refuse_inside(folder, output, "--output")
    if clips:
        refuse_inside(folder, clips, "--clips")
        place = files.absolute(clips)
        # The clips' names are not known yet, so a made-up one stands for them.
        outputs += [(path, results.CLIP) for path in [*results.in_the_way(place, queries), place / ".clip.mp4"]]
    if outputs:  # They lie outside the folder, where only a link can lead.
        linked = [folder / name for name in names if files.resolved(folder / name) != folder / name]
        for path, kind in outputs:
            claim(path, kind, linked, overwrite)


def index_videos(videos: files.PathLike, *, quick: bool = False, **library: Any) -> Update:
    """Brings a folder's index up to date, as `caem index` does. In a JAX cluster, every process must call it.

    The sparse first pass comes first, so that other processes can soon search the whole folder.

    Args:
        videos: The folder.
        quick: Ends after the first pass.
        **library: Any other argument of `VideoLibrary`.

    Returns:
        The paths of the files that were `encoded` and `kept`, and the reason for each that is `broken`.

    Example:
        print(caem_jax.index_videos("videos").broken)
    """
    if not videos_under(videos_folder(videos)):
        raise no_videos(videos)
    opened = VideoLibrary(videos, **library)
    is_shared = jax.process_count() > 1
    if not quick and not is_shared:
        with _progress_bar("First pass over") as show:
            opened.update(show, quick=True)
    update = _update(opened, quick, is_shared=is_shared)
    wait_for_all("index written")
    return update


def _update(library: VideoLibrary, quick: bool, offer_quick: bool = False, is_shared: bool = False) -> Update:
    with _progress_bar("First pass over" if quick else "Indexing", offer_quick) as show:
        update = library.update(show, quick=quick, shared=is_shared)
    for problem in update.broken.values():
        logger.warning("Skipped: %s", problem)
    if update.busy:
        logger.warning("Another process is indexing this folder.")
    elif not (is_shared and jax.process_index()) and not library.videos():
        raise CaemError(f"None of the {len(update.broken)} videos in {library.folder} can be read. Check the files.")
    return update


@contextlib.contextmanager
def _progress_bar(work: str, offer_quick: bool = False) -> Iterator[Callable[[Progress], None]]:
    """It also says what there is to do, and as soon as there is a pace, how long that takes."""
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    has_told = False

    def show(progress: Progress) -> None:
        nonlocal has_told
        if progress.files_total and not (progress.files_done or progress.current):
            length = _roughly(progress.seconds_total)
            logger.info("%s %d files, with %s of video.", work, progress.files_total, length)
        bar.set_description_str(f"{progress.files_done}/{progress.files_total} videos", refresh=False)
        if progress.seconds_left is not None:
            left = _roughly(progress.seconds_left)
            bar.set_postfix_str(f"{left} left", refresh=False)
            if not has_told and progress.seconds_left > _WORTH_TELLING:
                sooner = _roughly(progress.seconds_left / SPARSE_SECONDS)
                offer = f" With --quick, a first answer takes about {sooner}, and nothing is lost if you stop now."
                logger.info("That takes about %s.%s", left, offer * offer_quick)
                has_told = True
        bar.update(min(progress.seconds_done / (progress.seconds_total or 1), 1) - bar.n)

    with tqdm(total=1, bar_format=layout, delay=1, disable=None, leave=False, miniters=0) as bar:
        yield show


def _roughly(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def extract(
    videos: files.PathLike,
    output: files.PathLike,
    *,
    encoder: str | None = None,
    fps: float | None = None,
    batch_size: int | None = None,
    dtype: str | None = None,
    index: files.PathLike | None = None,
    overwrite: bool = False,
) -> Extraction:
    """Encodes a folder of videos into one HDF5 file of features. Videos that the file already holds are kept.

    The rows are made in the index, so a stopped run goes on where it was. In a JAX cluster, every process must call it.

    Args:
        videos: The folder, with its subfolders.
        output: The file to write.
        encoder: As for `VideoLibrary`. The default is the one that `output` records, else that of `VideoLibrary`.
        fps: Likewise.
        batch_size: As for `Extractor`.
        dtype: Likewise.
        index: The index's folder. The default lies in your cache folder.
        overwrite: Whether an `output` that holds no extracted features may be replaced.

    Returns:
        The ids of the videos that were `extracted` and `kept`, and the paths of those that are `broken`.

    Example:
        print(caem_jax.extract("videos", "features.hdf5").broken)
    """
    folder, names = find_videos(files.absolute(videos))
    paths = video_ids(filter(is_video_name, names))
    encoder_files = [files.absolute(encoder) / name for name in (*WEIGHT_FILES, "config.json")] if encoder else []
    target = claim(output, FEATURES, [*(folder / path for path in paths.values()), *encoder_files], overwrite)
    if files.is_remote(target):
        raise CaemError(f"{target} is in a bucket. Extract to a local file, and copy that.")
    root = os.fspath(files.resolved(folder))
    place = files.absolute(index) if index else None
    if place and not files.is_remote(folder):
        refuse_inside(files.Path(root), place, "--index")
    names = [name for name in names if folder / name != target]
    begun = begun_with(target, paths)
    store, extractor = open_index(place, encoder, fps, needed=begun, dtype=dtype, batch_size=batch_size)
    result = Extraction([], [], [])
    with _progress_bar("Extracting") as show:
        indexer = Indexer(root, store, extractor, show, shared=jax.process_count() > 1)
        if jax.process_index():
            indexer.run()
        else:
            result = extract_videos(indexer, folder, names, target, overwrite)
    wait_for_all("features written")
    return result
