"""Brings the catalogue's timed text up to date, from subtitles beside and inside the videos, and from their sound."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence

from caem_jax import files
from caem_jax.errors import printable
from caem_jax.search import DEFAULT_TRANSCRIBER
from caem_jax.search.index.coverage import job_of
from caem_jax.search.index.encoding import VideoJob
from caem_jax.search.index.progress import Progress, ProgressMeter
from caem_jax.search.index.ready import ReadyVideo
from caem_jax.search.index.transcript_files import Transcript, Transcripts
from caem_jax.search.index.video_files import stamp_of
from caem_jax.search.speech.tracks import Tracks
from caem_jax.video import subtitles
from caem_jax.video.source import BrokenVideo

_DETECTED = "detected"  # in place of the language of a transcript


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
            read, unread = subtitles.read_tracks(video.file, beside, video.video.duration, encoding)
            root = video.file.removesuffix(path)
            found = {files.shown(name.removeprefix(root)): cues for name, cues in read.items()}
            unread = {file.removeprefix(root): why for file, why in unread.items()}
            is_unheard = False
            if all(map(subtitles.is_forced, found)):
                transcript = transcripts.whole(video.checksum) or transcripts.begun(video.checksum) or Transcript("")
                is_unheard = not transcript.is_done and subtitles.has_sound(video.file)
                if heard := subtitles.within(transcript.cues, video.video.duration):
                    found = {"transcript": heard} | found
            tracks.record(path, stamp, video.video.duration, found, unread, is_unheard)
            problems |= unread
    return problems


def text_stamp(checksum: str, transcript: files.Path | None, beside: Sequence[str]) -> str:
    return checksum + files.digest([transcript and stamp_of(transcript), [(file, stamp_of(file)) for file in beside]])


@dataclasses.dataclass(frozen=True)
class TranscriptWriter:
    """Makes the transcripts of an index. Where a `model` or a `language` is named, any other's are made again."""

    transcripts: Transcripts
    model: str | None = None
    language: str | None = None

    def waiting(self, tracks: Tracks, videos: Sequence[ReadyVideo]) -> list[VideoJob]:
        """The videos to transcribe, with one of each set of copies."""
        texts = tracks.by_path()
        jobs = {}
        for video in videos:
            text = texts.get(video.video.path)
            if text is None or (text.tracks and not (text.is_unheard or self.model or self.language)):
                continue
            whole = self.transcripts.whole(video.checksum)
            # Version 0.3 heard only the mix of one track. Where that had no words, it noted no language.
            was_deaf = whole and not whole.cues and whole.language is None
            if (was_deaf or not self._suits(whole)) if whole else text.is_unheard:
                jobs[video.checksum] = job_of(video)
        return list(jobs.values())

    def _suits(self, transcript: Transcript) -> bool:
        return self.model in (None, transcript.transcriber) and self.language in (None, transcript.language)

    def run(
        self, jobs: Sequence[VideoJob], on_progress: Callable[[Progress], object], stop: threading.Event
    ) -> Iterator[dict[str, str]]:
        """Each goes on from where it was left. After each, and at a stop, it yields why any so far cannot be read."""
        if not jobs:
            return
        from caem_jax.search.speech.transcriber import Transcriber

        problems: dict[str, str] = {}
        meter = ProgressMeter(jobs, on_progress, problems, "sound")
        new = Transcript(self.model or DEFAULT_TRANSCRIBER, language=self.language or _DETECTED)
        transcriber = Transcriber(new.transcriber, self.language)
        for job in jobs:
            begun = self.transcripts.begun(job.checksum)
            transcript = new._replace(reached=begun.reached, cues=begun.cues) if begun and self._suits(begun) else new
            try:
                with contextlib.closing(transcriber.transcribe(job.file, transcript.reached)) as stretches:
                    for cues, reached in stretches:
                        transcript = new._replace(reached=reached, cues=[*transcript.cues, *cues])
                        self.transcripts.keep(job.checksum, transcript)
                        meter.advance(job, reached, False)
                        if stop.is_set():
                            yield problems
                            return
                self.transcripts.keep(job.checksum, transcript._replace(is_done=True))
            except BrokenVideo as error:
                problems[job.path] = printable(error)
            meter.advance(job, job.seconds, True)
            yield problems
