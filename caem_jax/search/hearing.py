"""Brings the catalogue's timed text up to date, from subtitles beside and inside the videos, and from their sound."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence

from caem_jax import files
from caem_jax.errors import printable
from caem_jax.search.filling import job_of
from caem_jax.search.progress import Meter, Progress
from caem_jax.search.ready import ReadyVideo
from caem_jax.search.tracks import Tracks
from caem_jax.search.transcripts import Transcript, Transcripts
from caem_jax.search.video_files import stamp_of
from caem_jax.video import subtitles
from caem_jax.video.source import BrokenVideo


def read_changes(
    tracks: Tracks, transcripts: Transcripts, videos: Sequence[ReadyVideo], stop: threading.Event
) -> dict[str, str]:
    """Reads the text of the videos for which it may have changed. It returns what cannot be read, by path."""
    known = tracks.by_path()
    encoding = tracks.subtitle_encoding()
    in_folder = functools.cache(subtitles.files_by_video)
    problems: dict[str, str] = {}
    for video in videos:
        if stop.is_set():
            break
        path = video.video.path
        try:
            folder, name = os.path.split(video.file)
            beside = in_folder(folder).get(name, [])
            transcribed = next(filter(os.path.exists, transcripts.files_of(video.checksum)), None)
            stamp = text_stamp(video.checksum, transcribed, beside) + encoding
        except OSError:  # It has gone since the folder was listed.
            continue
        # What failed is tried again, since a new mode or a drive that is back changes no stamp.
        if path not in known or known[path].stamp != stamp or known[path].problems:
            transcript = transcripts.whole(video.checksum) or transcripts.begun(video.checksum)
            problems |= _read(tracks, video, beside, transcript, stamp, encoding)
    return problems


def text_stamp(checksum: str, transcript: files.Path | None, beside: Sequence[str]) -> str:
    return checksum + files.digest([transcript and stamp_of(transcript), [(file, stamp_of(file)) for file in beside]])


def _read(
    tracks: Tracks, video: ReadyVideo, beside: Sequence[str], transcript: Transcript | None, stamp: str, encoding: str
) -> dict[str, str]:
    path = video.video.path
    duration = video.video.duration
    read, unread = subtitles.read_tracks(video.file, beside, duration, encoding)
    root = video.file.removesuffix(path)
    found = {files.shown(name.removeprefix(root)): cues for name, cues in read.items()}
    problems = {file.removeprefix(root): why for file, why in unread.items()}
    has_words = not all(map(subtitles.is_forced, found))
    has_sound = False
    with contextlib.suppress(BrokenVideo):  # The picture's pass names a damaged file.
        has_sound = subtitles.has_sound(video.file)
    is_unheard = has_sound and not has_words and not (transcript and transcript.is_done)
    if not has_words and transcript and (heard := subtitles.within(transcript.cues, duration)):
        found = {"transcript": heard} | found
    tracks.record(path, stamp, duration, found, problems, is_unheard)
    return problems


def transcribe(
    tracks: Tracks,
    transcripts: Transcripts,
    videos: Sequence[ReadyVideo],
    name: str,
    is_demanded: bool,
    on_progress: Callable[[Progress], object],
    stop: threading.Event,
) -> Iterator[dict[str, str]]:
    """Transcribes the videos that have sound and no text, each from where it was left.

    After each video, and at a stop, it yields why those that have failed cannot be read. If this transcriber
    `is_demanded` by name, the transcripts of any other are made again.
    """
    texts = tracks.by_path()
    waiting = {}
    for video in videos:
        is_unheard = video.video.path in texts and texts[video.video.path].is_unheard
        if not (is_unheard or is_demanded):
            continue
        whole = transcripts.whole(video.checksum)
        is_wanted = (is_demanded and whole.transcriber != name) if whole else is_unheard
        if is_wanted:
            begun = transcripts.begun(video.checksum)
            if begun is None or (is_demanded and begun.transcriber != name):
                begun = Transcript(name)
            waiting[video.checksum] = (job_of(video), begun)
    if not waiting:
        return
    from caem_jax.encoders.transcriber import Transcriber

    problems: dict[str, str] = {}
    meter = Meter([job for job, _ in waiting.values()], on_progress, problems, "sound")
    transcriber = Transcriber(name)
    for checksum, (job, transcript) in waiting.items():
        windows = transcriber.transcribe(job.file, transcript.reached, transcript.language)
        try:
            with contextlib.closing(windows):
                for cues, reached, language in windows:
                    transcript = Transcript(name, reached, language, False, [*transcript.cues, *cues])
                    transcripts.keep(checksum, transcript)
                    meter.advance(job, reached, False)
                    if stop.is_set():
                        yield problems
                        return
            transcripts.keep(checksum, transcript._replace(is_done=True))
        except BrokenVideo as error:
            problems[job.path] = printable(error)
        meter.advance(job, job.seconds, True)
        yield problems
