"""The one reader of video features: rows by video id, from any store, with several streams joined."""

import contextlib
import difflib
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from etils import epy
from jaxtyping import Float

from caem_jax import files
from caem_jax.errors import CaemError, argument, some_of
from caem_jax.readers import fields, stores
from caem_jax.readers.stores import choose_arrays, read_rows, reading

STREAM_SLACK = 2
_PADDING_SAMPLE = 16


def unit_rows(rows: Float[np.ndarray, "rows width"]) -> Float[np.ndarray, "rows width"]:
    """Rows of length 1. A row of zeros stays zeros."""
    return rows / np.maximum(np.sqrt(np.einsum("nd,nd->n", rows, rows)), 1e-12)[:, None]


class _Stream:
    """One store's videos, as checked rows."""

    def __init__(self, path: files.Path, wanted: list[str], transpose: bool) -> None:
        self.store = stores.open_store(path, wanted)
        self._wanted = wanted
        self._transpose = transpose
        self.path, self.names = path, self.store.names
        # VIDEO__settings stands for VIDEO, where only one name starts so.
        heads = epy.groupby((name for name in self.names if "__" in name), key=lambda name: name.partition("__")[0])
        self.aliases = {head: found[0] for head, found in heads.items() if len(found) == 1 and head not in ("", "v")}
        self.aliases |= {name: name for name in self.names}
        self.ids = fields.VideoIds(self.aliases, path, strict=True)
        self.joined: set[str] = set()  # the arrays of one video that were joined without being asked for
        self.trimmed: set[str] = set()

    def _stored(self, name: str) -> list[Float[np.ndarray, "_ _"]]:
        with contextlib.ExitStack() as stack:
            node, source = self.store.open(name, stack)
            with reading(source):
                chosen = choose_arrays(node, self._wanted, source)
            parts = [read_rows(array, source) for array in chosen.values()]
        if len(chosen) > 1 and not self._wanted:
            self.joined.update(chosen)
        return [np.ascontiguousarray(part.T) for part in parts] if self._transpose else parts

    @functools.cached_property
    def _has_one_length(self) -> bool:
        lengths = set()
        for name in sorted(self.names)[:: max(len(self.names) // _PADDING_SAMPLE, 1)]:
            with contextlib.suppress(CaemError):  # A video that is in use reports its own fault.
                lengths.add(len(self._stored(name)[0]))
        return len(lengths) == 1

    def read(self, name: str) -> list[Float[np.ndarray, "_ _"]]:
        """Rows of zeros at the end are padding if the videos all have one length, and are then cut."""
        parts = self._stored(name)
        if any(part[-1].any() or not part.any() for part in parts) or not self._has_one_length:
            return parts
        self.trimmed.add(name)
        length = max(np.flatnonzero(part.any(axis=1))[-1] + 1 for part in parts)
        return [part[:length] for part in parts]


class Features(contextlib.AbstractContextManager["Features"]):
    """Feature rows by video id, from one path or from several streams.

    `arrays` chooses among each video's named arrays, as in "rgb" or "rgb,flow". `transpose` reads arrays that are
    stored as [width, time]. With `most_rows`, streams are cut to so many rows and to the shortest, however far apart.
    """

    def __init__(self, paths: Sequence[files.PathLike], *, arrays: str = "", transpose: bool = False) -> None:
        wanted = [name.strip() for name in arrays.split(",") if name.strip()]
        self._streams = [_Stream(files.absolute(path), wanted, transpose) for path in paths]
        self._options = [[wanted, transpose]] if wanted or transpose else []
        self.name = " + ".join(stream.path.name for stream in self._streams)
        self.paths = [stream.path for stream in self._streams]
        self.location = ",".join(str(stream.path) for stream in self._streams)
        self.extractor: dict[str, Any] | None = self._streams[0].store.extractor if len(paths) == 1 else None
        self.most_rows = 0
        self._cut: set[str] = set()

    def __exit__(self, *_: object) -> None:
        for stream in self._streams:
            stream.store.stack.close()

    def _names(self, video: str) -> list[str] | None:
        names = [stream.aliases[found] for stream in self._streams if (found := stream.ids.find(video)) is not None]
        return names if len(names) == len(self._streams) else None

    def __contains__(self, video: str) -> bool:
        return self._names(video) is not None

    @property
    def videos(self) -> list[str]:
        return self._streams[0].names

    def signature(self) -> list[Any]:
        """Changes whenever any file that the rows come from does."""
        return [*(stream.store.signature() for stream in self._streams), *self._options, self.most_rows]

    def refuse_shared(self, videos: Iterable[str]) -> None:
        """Raises if videos of different folders would be given the same rows."""
        owners: dict[tuple[int, str], str] = {}
        for video in videos:
            for index, name in enumerate(self._names(video) or ()):
                first = owners.setdefault((index, name), video)
                if fields.folder_of(first) != fields.folder_of(video):
                    raise CaemError(
                        f"{self._streams[index].path}: the videos {first} and {video} would both use {name}. "
                        "Keep their features in subfolders or groups named as the videos' folders are."
                    )

    def repairs(self) -> list[str]:
        """What was assumed or mended in the videos read so far."""
        notes = []
        for stream in self._streams:
            if joined := sorted(stream.joined, reverse=True):
                notes.append(
                    f"{stream.path.name}: each video's {' and '.join(joined)} are scaled to unit length and joined. "
                    f"Choose one with {argument('data.feature_arrays', joined[0].rpartition('/')[2])}."
                )
            if stream.trimmed:
                notes.append(
                    f"{stream.path.name}: {len(stream.trimmed):,} videos are padded to one length with rows of zeros "
                    f"({some_of(sorted(stream.trimmed), 3)}), and those rows are left out. "
                    "If longer videos were cut to that length, extract them again."
                )
        if self._cut:
            notes.append(
                f"{self.name}: {len(self._cut):,} videos ({some_of(sorted(self._cut), 3)}) are cut to their shortest "
                f"stream, and to {self.most_rows} rows at most, as Moment-DETR reads them."
            )
        return notes

    def duration(self, video: str) -> float | None:
        """The duration that an HDF5 file keeps with the video, if any."""
        names = self._names(video)
        return None if names is None else self._streams[0].store.duration(names[0])

    def durations(self) -> dict[str, float]:
        return {video: length for video in self.videos if (length := self._streams[0].store.duration(video))}

    def read(self, video: str) -> Float[np.ndarray, "rows width"]:
        names = self._names(video)
        if names is None:
            close = [name for name in self.videos if video in name] or difflib.get_close_matches(video, self.videos)
            held = f"Did you mean {some_of(close)}?" if close else f"It has {some_of(self.videos) or 'none'}."
            raise CaemError(f"{self.location} has no video {video!r}. {held}")
        return self._joined(video, names)

    def read_only_video(self) -> Float[np.ndarray, "rows width"]:
        """The rows of a source that holds one video, whatever each stream calls it."""
        for stream in self._streams:
            if len(stream.names) != 1:
                raise CaemError(
                    f"{stream.path} holds {len(stream.names):,} videos. Choose one with {argument('video_id')}."
                )
        return self._joined(self.videos[0], [stream.names[0] for stream in self._streams])

    def _joined(self, video: str, names: list[str]) -> Float[np.ndarray, "rows width"]:
        parts = [part for stream, name in zip(self._streams, names, strict=True) for part in stream.read(name)]
        lengths = [len(part) for part in parts]
        kept = min(*lengths, self.most_rows) if self.most_rows else min(lengths)
        if self.most_rows and kept < max(lengths):
            self._cut.add(video)
        elif max(lengths) - kept > STREAM_SLACK:
            raise CaemError(
                f"{self.location}: the streams of {video} have {' and '.join(map(str, lengths))} rows, "
                f"more than {STREAM_SLACK} apart. Extract them at the same rate."
            )
        if len(parts) == 1:
            return parts[0][:kept]
        return np.concatenate([unit_rows(part[:kept]) for part in parts], axis=1)
