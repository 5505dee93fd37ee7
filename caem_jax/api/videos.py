"""Searching a folder of videos once, and extracting its features."""

import logging
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from caem_jax import files
from caem_jax.encoders import DEFAULT_ENCODER
from caem_jax.encoders.extractor import Extractor
from caem_jax.encoders.pretrained import WEIGHT_FILES
from caem_jax.errors import CaemError
from caem_jax.inference.ranking import require_sentences
from caem_jax.search import results
from caem_jax.search.extraction import Extraction, extract_videos, find_videos
from caem_jax.search.indexing import Progress
from caem_jax.search.library import Match, VideoLibrary
from caem_jax.search.location import indexed_rows
from caem_jax.search.video_files import no_videos, refuse_inside, videos_folder, videos_under
from caem_jax.storage.outputs import FEATURES, claim

logger = logging.getLogger(__name__)


def search_videos(
    queries: Sequence[str] | str,
    videos: files.PathLike,
    *,
    top_k: int = 10,
    per_video: int | None = None,
    length: float | None = None,
    all: bool = False,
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
    _update(opened)
    found = opened.search_many(queries, top_k, per_video=per_video, length=length, all=all)
    answers = dict(zip(queries, found, strict=True))
    if output:
        results.write_results(output, answers)
    if clips:
        written = results.write_clips(opened, answers, files.absolute(clips))
        logger.info("Wrote %d clip%s to %s.", written, "s" * (written != 1), clips)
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


def _update(library: VideoLibrary) -> None:
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    with tqdm(total=1, bar_format=layout, delay=1, disable=None, leave=False, miniters=0) as bar:

        def show(progress: Progress) -> None:
            if progress.files_total and not (progress.files_done or progress.current):
                length = tqdm.format_interval(progress.seconds_total)
                logger.info("Indexing %d new or changed videos, which last %s.", progress.files_total, length)
            bar.set_description_str(f"Indexing {progress.files_done}/{progress.files_total}", refresh=False)
            if progress.seconds_left is not None:
                bar.set_postfix_str(f"{tqdm.format_interval(progress.seconds_left)} left", refresh=False)
            bar.update(min(progress.seconds_done / (progress.seconds_total or 1), 1) - bar.n)

        update = library.update(show)
    for problem in update.broken.values():
        logger.warning("Skipped: %s", problem)
    if update.busy:
        ready = len(library.videos())
        logger.warning("Another process is indexing this folder, so only its %d finished videos are searched.", ready)
    elif not library.videos():
        raise CaemError(f"None of the {len(update.broken)} videos in {library.folder} can be read. Check the files.")


def extract(
    videos: files.PathLike,
    output: files.PathLike,
    *,
    encoder: str = DEFAULT_ENCODER,
    fps: float = 1.0,
    batch_size: int = 8,
    index: files.PathLike | None = None,
    overwrite: bool = False,
) -> Extraction:
    """Encodes a folder of videos into one HDF5 file of features. Videos that the file already holds are kept.

    Args:
        videos: The folder, with its subfolders.
        output: The file to write.
        encoder: A CLIP, SigLIP or SigLIP 2 model, by hub name or folder.
        fps: Feature rows a second.
        batch_size: Frames encoded at once.
        index: The index to copy rows from, if it is not the one in your cache folder.
        overwrite: Whether an `output` that holds no extracted features may be replaced.

    Returns:
        The ids of the videos that were `extracted` and `kept`, and the paths of those that are `broken`.

    Example:
        print(caem_jax.extract("videos", "features.hdf5").broken)
    """
    found = find_videos(files.absolute(videos))
    encoder_files = [files.absolute(encoder) / name for name in (*WEIGHT_FILES, "config.json")]
    target = claim(output, FEATURES, [*found.values(), *encoder_files], overwrite)
    extractor = Extractor(encoder, fps, batch_size=batch_size)
    known_rows = indexed_rows(extractor, files.absolute(index) if index else None)
    return extract_videos(found, target, extractor, known_rows, overwrite)
