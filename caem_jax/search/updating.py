"""The indexing of a `VideoLibrary`: the picture, subtitles and transcripts, and how far each has come."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax

from caem_jax import files
from caem_jax.encoders.extractor import Extractor
from caem_jax.search.index.catalogue import DamagedIndex, despite_damage
from caem_jax.search.index.coverage import LEADING, Coverage, encoded_share, job_of, missing_at_ends
from caem_jax.search.index.encoding import DraftEncoder, Pass, VideoJob
from caem_jax.search.index.indexing import Indexer, Update, dealt_out, take_lock
from caem_jax.search.index.progress import Progress
from caem_jax.search.index.ready import IndexedVideo, ReadyVideo, ReadyVideos
from caem_jax.search.index.store import IndexStore
from caem_jax.search.index.video_files import names_under, videos_under
from caem_jax.search.query.matches import Match
from caem_jax.search.query.speech import SpeechSearch
from caem_jax.search.speech import transcripts
from caem_jax.video import subtitles

Result = TypeVar("Result")


@dataclasses.dataclass
class Updater:
    """Keeps the index of one folder up to date. `VideoLibrary` documents the methods of the same names."""

    _store: IndexStore
    _extractor: Extractor
    _ready: ReadyVideos
    _speech: SpeechSearch
    _transcribing: transcripts.TranscriptWriter
    progress: Progress = dataclasses.field(default_factory=Progress)

    def update(
        self, on_progress: Callable[[Progress], object], stop: threading.Event, which: Pass, wait: bool, shared: bool
    ) -> Update:
        report = functools.partial(self._report, on_progress)
        indexer = Indexer(self._ready.folder, self._store, self._extractor, report, stop, which, shared=shared)

        def attempt() -> Update:
            indexer.only = self._admitted(names_under) if self._ready.narrowing else None
            update = indexer.run(wait or shared)
            if not (update.busy or (shared and jax.process_index())):
                update.broken |= self._update_text(report, stop)
                if not self._ready.narrowing:
                    update.broken |= subtitles.unpaired(
                        self._ready.folder, names_under(self._ready.folder, skip=self._store.place)
                    )
            return update

        return despite_damage(attempt)

    def first_pass(
        self, on_progress: Callable[[Progress], object], stop: threading.Event, wait: bool, shared: bool
    ) -> Update:
        """Every video can be searched before any gets a closer look."""
        update = self.update(on_progress, stop, Pass.SPARSE, wait, shared)
        if shared or (not update.busy and self._wants_closer_look()):
            update.broken |= self.update(on_progress, stop, Pass.CLOSER, wait, shared).broken
        return update

    def _wants_closer_look(self) -> bool:
        drafts = (video.content.draft for video in self._ready.distinct())
        return any(draft and draft.closer_rows for draft in drafts)

    def mending(self, work: Callable[[], Result]) -> Result:
        """Damage may lie in a part of the catalogue that no update has read."""

        def attempt() -> Result:
            try:
                return work()
            except DamagedIndex:
                self.update(lambda _: None, threading.Event(), Pass.SPARSE, wait=False, shared=False)
                raise

        return despite_damage(attempt)

    def transcribe(
        self, on_progress: Callable[[Progress], object], stop: threading.Event, shared: bool
    ) -> dict[str, str]:
        report = functools.partial(self._report, on_progress)
        problems: dict[str, str] = {}
        is_first = not (shared and jax.process_index())
        with contextlib.ExitStack() as stack:
            if is_first:
                lock = self._store.place / f".{files.digest(self._ready.folder)}.transcribing.lock"
                take_lock(stack, lock, f"transcribing {self._ready.folder}")
            if shared:  # What fails here is tried again below, and named.
                jobs = self._to_transcribe() if is_first else []
                with dealt_out(jobs, self._store.place, self._ready.folder, "transcribing") as share:
                    list(self._transcribing.run(share, report, stop))
                if not is_first:
                    return problems
                self._read_transcripts()
            # Video by video, since each can then be searched while the next is heard.
            for problem in self._transcribing.run(self._to_transcribe(), report, stop):
                problems |= problem
                self._read_transcripts()
        return problems

    def _to_transcribe(self) -> list[VideoJob]:
        return self._transcribing.waiting(self._speech.tracks, self._ready.all())

    def _read_transcripts(self) -> None:
        self.mending(lambda: self._update_text(lambda _: None, threading.Event()))

    def wordless(self) -> list[IndexedVideo]:
        texts = self._speech.tracks.by_path()
        bare = {path for path, text in texts.items() if all(map(subtitles.is_forced, text.tracks))}
        ready = (each for each in self._ready.all() if each.video.path in bare)
        return [each.video for each in ready if self._store.transcripts.whole(each.checksum)]

    def untranscribed(self) -> list[IndexedVideo]:
        unheard = {path for path, text in self._speech.tracks.by_path().items() if text.is_unheard}
        return [each.video for each in self._ready.all() if each.video.path in unheard]

    def count_with_text(self) -> int:
        return len(self._tracks_by_video())

    def text_version(self) -> str:
        """Differs after any of the text has changed, or got its rows."""
        return files.digest([self._tracks_by_video(), self._speech.encoded_count()])

    def _tracks_by_video(self) -> list[dict[str, str]]:
        texts = self._speech.tracks.by_path()
        return [text.tracks for each in self._ready.all() if (text := texts.get(each.video.path)) and text.tracks]

    def _report(self, on_progress: Callable[[Progress], object], progress: Progress) -> None:
        self.progress = progress
        on_progress(progress)

    def _update_text(self, report: Callable[[Progress], object], stop: threading.Event) -> dict[str, str]:
        videos = self._ready.all()
        problems = transcripts.read_changes(self._speech.tracks, self._store.transcripts, videos, stop)
        self._speech.encode(videos, report, stop)
        return problems

    def _admitted(self, listed: Callable[[str], list[str]]) -> list[str]:
        paths = [self._ready.narrowing.file] if self._ready.narrowing.file else listed(self._ready.folder)
        return self._ready.narrowing.admitted(paths, self._ready.folder, self._store)

    def coverage(self) -> Coverage:
        ready = self._ready.all()
        settled = {path for path, entry in self._store.entries(self._ready.folder).items() if entry.problem}
        waiting = set(self._admitted(videos_under)) - settled - {video.video.path for video in ready}
        return Coverage(len(ready), len(waiting), self.encoded_share() if ready else float(not waiting))

    def encoded_share(self) -> float:
        return encoded_share(self._ready.distinct())

    def fill_in(self, matches: Sequence[Match]) -> bool:
        seen = [match for match in matches[:LEADING] if match.source == "picture"]
        moments = [(self._ready.find(match.video), match.start, match.end) for match in seen]
        missing = missing_at_ends(moments, self._extractor.description["rows_per_second"])
        if missing:
            DraftEncoder(self._store, self._extractor, self._store.is_final).run_ahead(missing)
            self._store.announce_change()
        return bool(missing)

    def complete(self, paths: Iterable[str]) -> None:
        """Makes the final rows of those of these videos that have had only the first pass."""
        jobs = [job_of(video) for video in map(self._ready.find, paths) if video.content.draft]
        for job, _, is_over in DraftEncoder(self._store, self._extractor, self._store.is_final).run(jobs, Pass.FULL):
            if job.error:
                raise job.error
            if is_over:
                self._store.adopt_draft(job.checksum)

    def speech_features(self) -> tuple[dict[str, Any], dict[str, ReadyVideo]]:
        """What made the rows of the text, and by their paths the videos that have whole text."""
        extractor = self._speech.required().extractor.description
        unheard = set(self.untranscribed())
        found = {}
        for ready in self._ready.all():
            if ready.video not in unheard and (content := self._speech.content(ready)):
                found[ready.video.path] = ready._replace(content=content)
        return extractor, found
