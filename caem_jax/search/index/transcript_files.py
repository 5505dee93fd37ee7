"""The transcripts of an index, by their videos' checksums. They take hours to make, so each is a file of its own."""

from collections.abc import Sequence
from typing import NamedTuple

from caem_jax import files
from caem_jax.readers.cues import Cue
from caem_jax.search.index import records


class Transcript(NamedTuple):
    """What Whisper has written down of one video, up to the second that it has `reached`."""

    transcriber: str
    reached: float = 0.0
    language: str | None = None
    is_done: bool = False
    cues: Sequence[Cue] = ()


class Transcripts:
    """An index's files of transcripts. A whole one stays until the one that replaces it is whole too."""

    def __init__(self, index: files.Path) -> None:
        self._folder = index / "transcripts"

    def files_of(self, checksum: str) -> tuple[files.Path, files.Path]:
        """Where the whole transcript lies, and one that is begun."""
        return self._folder / f"{checksum}.json", self._folder / f"{checksum}.begun.json"

    def whole(self, checksum: str) -> Transcript | None:
        return _read(self.files_of(checksum)[0])

    def begun(self, checksum: str) -> Transcript | None:
        return _read(self.files_of(checksum)[1])

    def keep(self, checksum: str, transcript: Transcript) -> None:
        whole, begun = self.files_of(checksum)
        records.write(whole if transcript.is_done else begun, transcript)
        if transcript.is_done:
            begun.unlink(missing_ok=True)


def _read(path: files.Path) -> Transcript | None:
    if values := records.read(path):
        transcript = Transcript(*values)
        return transcript._replace(cues=[Cue(*cue) for cue in transcript.cues])
    return None
