"""Indexing a folder of videos, searching it once, and extracting its features."""

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from tqdm import tqdm

from caem_jax import files
from caem_jax.encoders.extractor import SPEECH_KIND
from caem_jax.encoders.queries import require_sentences
from caem_jax.errors import CaemError, argument, some_of
from caem_jax.files import wait_for_all_processes
from caem_jax.search import results
from caem_jax.search.index.catalogue import despite_damage
from caem_jax.search.index.encoding import Pass
from caem_jax.search.index.extraction import Extraction, add_to_file, begun_with, extract_videos, find_videos, video_ids
from caem_jax.search.index.indexing import Indexer, Update
from caem_jax.search.index.location import cache_folder, open_index
from caem_jax.search.index.progress import Progress
from caem_jax.search.index.video_files import (
    folder_of,
    is_video_name,
    no_videos,
    refuse_inside,
    videos_path,
    videos_under,
    with_subtitles,
)
from caem_jax.search.library import VideoLibrary
from caem_jax.search.query.matches import Match
from caem_jax.search.query.query import Example, SearchOptions, sources
from caem_jax.storage.outputs import FEATURES, claim
from caem_jax.video.pictures import read_picture

logger = logging.getLogger(__name__)

_ROUNDS = 3  # of filling in and searching again, since new rows can move a moment or bring another to the top
_FIRST_PASS_SHARE = 0.3  # of the frames, in edited footage
_WORTH_TELLING = 60  # seconds of waiting


def search_videos(
    queries: Sequence[str] | str | None,
    videos: files.PathLike,
    *,
    image: files.PathLike | None = None,
    in_: str | None = None,
    transcribe: bool = False,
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
        queries: One sentence, or several, or None with an `image`.
        videos: The folder of videos, with its subfolders, or one video. It is never written to.
        image: A picture to look for. Its moments are returned under its file's name.
        in_: "picture" or "speech", to search that alone. The default is both. Speech needs only the first pass.
        transcribe: Transcribes the videos that have sound and no subtitles first.
        top_k: As for `VideoLibrary.search`.
        per_video: As for `VideoLibrary.search`.
        length: As for `VideoLibrary.search`.
        all: As for `VideoLibrary.search`.
        quick: Answers after a first pass of one frame in 4 to 8 seconds, filled in only around the best moments.
        clips: A folder in which each moment becomes an MP4 file.
        output: A file for the moments: .csv, .vtt, or a timeline in .otio, .edl or .fcpxml.
        overwrite: Whether outputs that caem-jax did not write may be replaced.
        **library: Any other argument of `VideoLibrary`.

    Example:
        found = caem_jax.search_videos("a car turns left", "videos", clips="found")
        print(found["a car turns left"][0])
    """
    if (queries is None) == (image is None):
        raise CaemError("Give either sentences or an image to search for.")
    queries = [queries] if isinstance(queries, str) else queries or []
    require_sentences(queries)  # Mistakes are refused before the encoder is downloaded.
    SearchOptions(top_k, per_video, length, all)
    searches_speech = "speech" in sources(in_) and image is None
    if image is not None:
        read_picture(image)
        queries = [files.shown(files.absolute(image).name)]
    _claim_outputs(queries, videos_path(videos), [image, *_named_inputs(library)], output, clips, overwrite)
    opened = VideoLibrary(videos, **library)
    if all and in_ != "speech":
        opened.require_level()  # before hours of indexing
    update = _update(opened, Pass.SPARSE if in_ == "speech" else _last_pass(quick), transcribe, is_search=True)
    asked: Sequence[str | Example] = queries if image is None else [opened.picture(image)]
    search = functools.partial(opened.search_many, asked, top_k, per_video=per_video, length=length, all=all, in_=in_)
    found = search()
    for _ in range(_ROUNDS):
        if not sum(map(opened.fill_in, found)):
            break
        found = search()
    if searches_speech:
        _remark_on_speech(opened, queries, in_)
    if ((quick and in_ != "speech") or update.busy) and (remark := opened.coverage().remark()):
        logger.warning("%s", remark)
    answers = dict(zip(queries, found, strict=True))
    if output:
        files_written = results.write_results(output, answers, opened.file)
        if len(files_written) > 1:
            logger.info("Wrote the cues of each video apart: %s.", some_of(path.name for path in files_written))
    if clips:
        written = results.write_clips(opened, answers, files.absolute(clips))
        logger.info("Wrote %d clip%s to %s.", written, "s" * (written != 1), clips)
    closest = sum(match.confident is False for matches in found for match in matches)
    if closest and (output or clips):
        logger.info(
            "Of the moments written, %d show only what is closest; %s writes matches alone.",
            closest,
            argument("all", True),
        )
    return answers


def _remark_on_speech(library: VideoLibrary, queries: Sequence[str], in_: str | None) -> None:
    remarks = dict.fromkeys(remark for query in queries for remark in library.queries.speech_remarks(query, in_))
    if count := len(library.untranscribed()):
        have = "1 video has" if count == 1 else f"{count:,} videos have"
        remedy = f"To search what is said there, add {argument('transcribe', True)}."
        remarks[f"{have} sound and no subtitles. {remedy}"] = None
    for remark in remarks:
        logger.warning("%s", remark)


def _named_inputs(library: Mapping[str, Any]) -> list[files.PathLike]:
    """The models and the index that these arguments of `VideoLibrary` name."""
    named = [library.get(name) for name in ("model", "encoder", "speech_encoder", "transcriber", "index")]
    return [cache_folder(), *(path for path in named if isinstance(path, str | os.PathLike))]


def _claim_outputs(
    queries: Sequence[str],
    folder: files.Path,
    inputs: Sequence[files.PathLike | None],
    output: files.PathLike | None,
    clips: files.PathLike | None,
    overwrite: bool,
) -> None:
    names = videos_under(folder)
    if not names:
        raise no_videos(folder)
    outputs = []
    if output:
        outputs += results.outputs_of(output, names)
        refuse_inside(folder, output, argument("output"))
    if clips:
        refuse_inside(folder, clips, argument("clips"))
        place = files.absolute(clips)
        # The clips' names are not known yet, so a made-up one stands for them.
        outputs += [(path, results.CLIP) for path in [*results.in_the_way(place, queries), place / ".clip.mp4"]]
    if outputs:  # They lie outside the folder, where only a link or a single video's subtitles can lead.
        read = map(files.resolved, with_subtitles(folder_of(folder), names))
        outside = [path for path in read if not path.is_relative_to(folder) and not results.CUES.wrote(path)]
        for path, kind in outputs:
            claim(path, kind, [*inputs, *outside], overwrite)


def index_videos(videos: files.PathLike, *, quick: bool = False, transcribe: bool = False, **library: Any) -> Update:
    """Brings a folder's index up to date, as `caem index` does. In a JAX cluster, every process must call it.

    The sparse first pass comes first, so that other processes can soon search the whole folder. If another process is
    indexing the folder, this waits for it.

    Args:
        videos: The folder of videos, with its subfolders, or one video. It is never written to.
        quick: Ends after the first pass.
        transcribe: Also transcribes the videos that have sound and no subtitles, after the first pass.
        **library: Any other argument of `VideoLibrary`.

    Returns:
        The paths of the files that were `encoded` and `kept`, and the reason for each that is `broken`.

    Example:
        print(caem_jax.index_videos("videos").broken)
    """
    if not videos_under(videos_path(videos)):
        raise no_videos(videos)
    return _update(VideoLibrary(videos, **library), _last_pass(quick), transcribe)


def _last_pass(quick: bool) -> Pass:
    return Pass.CLOSER if quick else Pass.FULL


def _update(library: VideoLibrary, last: Pass, transcribe: bool, is_search: bool = False) -> Update:
    """Transcribing comes between the picture's passes. A search neither waits for other processes nor shares work."""
    shared = jax.process_count() > 1 and not is_search
    update = Update()
    unheard = {}
    if last is Pass.CLOSER:
        with _progress_bar("First pass over") as show:
            update = library.update(show, quick=True, wait=not is_search, shared=shared)
    elif last is Pass.SPARSE or transcribe or not (is_search or shared):
        with _progress_bar("First pass over") as show:
            update = library.updater.update(show, threading.Event(), Pass.SPARSE, not is_search, shared)
    if transcribe:
        with _progress_bar("Transcribing") as show:
            unheard = library.transcribe(show, shared=shared)
    if last is Pass.FULL:
        with _progress_bar("Indexing", offer_quick=is_search) as show:
            update = library.update(show, wait=not is_search, shared=shared)
    update.broken |= unheard
    if shared:
        wait_for_all_processes("index written")  # JAX aborts every process 300 seconds after the first has left.
    if not (shared and jax.process_index()):
        _report(library, update, transcribe)
    return update


def _report(library: VideoLibrary, update: Update, has_transcribed: bool) -> None:
    if has_transcribed and (wordless := library.wordless()):
        logger.warning("No words were heard in the sound of %s.", some_of(files.shown(each.path) for each in wordless))
    for problem in update.broken.values():
        logger.warning("Skipped: %s", problem)
    if update.busy:
        logger.warning("Another process is indexing this folder.")
    elif not library.videos() and update.broken:
        raise CaemError(f"None of the {len(update.broken)} videos in {library.folder} can be read. Check the files.")
    elif not library.videos():
        raise CaemError(
            f"No video in {library.folder} fits. Loosen {argument('include')}, {argument('exclude')}, "
            f"{argument('after')} or {argument('before')}."
        )


@contextlib.contextmanager
def _progress_bar(work: str, offer_quick: bool = False) -> Iterator[Callable[[Progress], None]]:
    """It also says what there is to do, and as soon as there is a pace, how long that takes."""
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    has_told = False

    def show(progress: Progress) -> None:
        nonlocal has_told
        if progress.files_total and not (progress.files_done or progress.current):
            length = _roughly(progress.seconds_total)
            doing = {"text": "Reading the text of", "closer": "Looking closer at"}.get(progress.work, work)
            logger.info(
                "%s %d file%s, with %s of video.", doing, progress.files_total, "s" * (progress.files_total > 1), length
            )
            has_told = False
        bar.set_description_str(f"{progress.files_done}/{progress.files_total} videos", refresh=False)
        if progress.seconds_left is not None:
            left = _roughly(progress.seconds_left)
            bar.set_postfix_str(f"{left} left", refresh=False)
            if not has_told and progress.seconds_left > _WORTH_TELLING:
                sooner = _roughly(progress.seconds_left * _FIRST_PASS_SHARE)
                offer = (
                    f" With {argument('quick', True)}, a first answer takes up to about {sooner}, and nothing is lost "
                    "if you stop now."
                )
                logger.info("That takes about %s.%s", left, offer * (offer_quick and progress.work == "picture"))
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
    in_: str = "picture",
    speech_encoder: str | None = None,
    transcribe: bool = False,
    transcriber: str | None = None,
    language: str | None = None,
    subtitle_encoding: str | None = None,
    overwrite: bool = False,
) -> Extraction:
    """Encodes a folder of videos into one HDF5 file of features.

    The rows are made in the index, so a stopped run goes on where it was. In a JAX cluster, every process must call it.

    Args:
        videos: A folder of video files, with its subfolders.
        output: The HDF5 file to write. Videos that it already holds are kept.
        encoder: A CLIP, SigLIP or SigLIP 2 model. The default is that of `output`, or google/siglip2-base-patch16-224.
        fps: Feature rows a second. The default is as many as `output` has, or 1.
        batch_size: As for `Extractor`.
        dtype: As for `Extractor`.
        index: The folder of the index in which the rows are made. The default lies in your cache folder.
        in_: With "speech", the rows are those of each video's subtitles or transcript, one a second.
        speech_encoder: For speech: the sentence encoder. The default is that of `output`, or else that of `search`.
        transcribe: For speech: also transcribes the videos that have sound and no subtitles.
        transcriber: As for `VideoLibrary`.
        language: As for `VideoLibrary`.
        subtitle_encoding: As for `VideoLibrary`.
        overwrite: Whether an `output` that holds no extracted features may be replaced.

    Returns:
        The ids of the videos that were `extracted` and `kept`, and the paths of those that are `broken`.

    Example:
        print(caem_jax.extract("videos", "features.hdf5").broken)
    """
    folder, names = find_videos(files.absolute(videos))
    paths = video_ids(filter(is_video_name, names))
    options: dict[str, Any] = {"encoder": encoder, "index": index, "transcriber": transcriber}
    options |= {"language": language, "subtitle_encoding": subtitle_encoding}
    inputs = with_subtitles(folder, paths.values()) + _named_inputs(options | {"speech_encoder": speech_encoder})
    target = claim(output, FEATURES, inputs, overwrite)
    if files.is_remote(target):
        raise CaemError(f"{target} is in a bucket. Extract to a local file, and copy that.")
    root = os.fspath(files.resolved(folder))
    place = files.absolute(index) if index else None
    if place and not files.is_remote(folder):
        refuse_inside(files.Path(root), place, argument("index"))
    names = [name for name in names if folder / name != target]
    begun = begun_with(target, paths)
    if begun and (begun.get("kind") == SPEECH_KIND) != (sources(in_) == ["speech"]):
        raise CaemError(
            f"{target} holds features that are not of the {in_}. Choose a new {argument('output')}, or another "
            f"{argument('in_')}."
        )
    if in_ != "speech" and (transcribe or speech_encoder or transcriber or language or subtitle_encoding):
        raise CaemError(
            f"The options of transcripts, subtitles and their encoder are for speech. Add {argument('in_', 'speech')}."
        )
    result = Extraction([], [], [])
    if in_ != "speech":
        store, extractor = open_index(place, encoder, fps, needed=begun, dtype=dtype, batch_size=batch_size)
        with _progress_bar("Extracting") as show:
            indexer = Indexer(root, store, extractor, show, shared=jax.process_count() > 1)
            if jax.process_index():
                indexer.run()
            else:
                result = despite_damage(lambda: extract_videos(indexer, folder, names, target, overwrite))
    else:
        speech_encoder = speech_encoder or (begun or {}).get("model")
        library = VideoLibrary(videos, fps=fps, dtype=dtype, speech_encoder=speech_encoder, **options)
        update = _update(library, Pass.SPARSE, transcribe)
        if not jax.process_index():
            result = _extract_speech(library, update, target, overwrite)
    wait_for_all_processes("features written")
    return result


def _extract_speech(library: VideoLibrary, update: Update, output: files.Path, overwrite: bool) -> Extraction:
    unheard = set(library.untranscribed())
    silent = [video.path for video in library.videos() if video in unheard or not library.cues(video.path)]
    remedy = "Put subtitles beside them" + (f", or add {argument('transcribe', True)}." if unheard else ".")
    if len(silent) == len(library.videos()):
        raise CaemError(
            f"No video in {library.folder} has subtitles or a whole transcript: {some_of(silent)}. {remedy}"
        )
    if silent:
        logger.warning("Left out, since they have half a transcript or no text: %s. %s", some_of(silent), remedy)
    left_out = {path: library.folder / path for path in silent}
    extracted = add_to_file(output, *library.updater.speech_features(), left_out, overwrite)
    return Extraction(extracted, [], [library.folder / path for path in update.broken])
