"""A stand-in for Google Storage. It has no folders, cannot rename one, and caches listings as gcsfs does."""

import importlib.util
import os
import pathlib
import sys
import types

import fsspec
import pytest
from array_record.python import array_record_module
from etils import epath
from orbax.checkpoint._src.path import gcs_utils
from tensorboardX import record_writer


class Bucket(fsspec.AbstractFileSystem):
    """Each object is a file under `disk`, where TensorStore and ArrayRecord reach it without this cache."""

    protocol = ("gs", "gcs")
    cachable = False
    disk: pathlib.Path
    asked: list[str]

    @classmethod
    def on_disk(cls, path):
        cls.asked.append(name := cls._strip_protocol(path))
        return cls.disk / name

    def ls(self, path, detail=True, **_):
        path, place = self._strip_protocol(path), self.on_disk(path)
        listing = self.dircache.get(path)
        if listing is None:
            entries = [place] if place.is_file() else sorted(place.glob("*"))
            listing = [described for entry in entries if (described := self._describe(entry))]
            if not listing:
                raise FileNotFoundError(path)
            self.dircache[path] = listing
        return listing if detail else [entry["name"] for entry in listing]

    def _describe(self, entry):
        name = str(entry.relative_to(self.disk))
        try:
            if entry.is_file():
                return {"name": name, "type": "file", "size": entry.stat().st_size, "mtime": entry.stat().st_mtime}
        except FileNotFoundError:  # Another thread has just deleted it.
            return None
        holds_objects = any(names for _, _, names in os.walk(entry))
        return {"name": name, "type": "directory", "size": 0} if holds_objects else None

    def _open(self, path, mode="rb", **_):
        place = self.on_disk(path)
        if "r" not in mode:
            place.parent.mkdir(parents=True, exist_ok=True)
            self.dircache.clear()
        return place.open(mode)

    def cp_file(self, source, target, **_):
        self.pipe_file(target, self.on_disk(source).read_bytes())

    def mv(self, source, target, **_):
        if self.isdir(source):
            raise OSError(f"{source} is not an object, so it cannot be renamed")
        self.cp_file(source, target)
        self.rm_file(source)

    def rm_file(self, path):
        if not (place := self.on_disk(path)).is_dir():
            place.unlink()
        self.dircache.clear()


def install(disk, monkeypatch):
    """Sends every library's gs:// paths to `disk`. Each patch fails if its target is gone, before any is used."""
    if importlib.util.find_spec("tensorflow"):
        pytest.skip("With TensorFlow installed, epath would bypass the stand-in")
    for client in ("gcsfs", "google.auth", "google.cloud"):  # A library that was missed fails to import these.
        monkeypatch.setitem(sys.modules, client, None)
    Bucket.disk, Bucket.asked = disk, []
    for protocol in Bucket.protocol:
        fsspec.register_implementation(protocol, Bucket, clobber=True)
    monkeypatch.setattr(fsspec.config, "conf", {})
    epath.backend.fsspec_backend._get_filesystem.cache_clear()

    def local(path):
        return str(Bucket.on_disk(path)) if str(path).startswith("gs://") else path

    monkeypatch.setattr(gcs_utils, "_get_bucket_info", lambda _: gcs_utils._BucketInfo())
    monkeypatch.setattr(gcs_utils, "get_kvstore_for_gcs", lambda path: {"driver": "file", "path": local(path)})
    events = types.SimpleNamespace(open=lambda path: Bucket().open(path, "wb"), directory_check=lambda _: None)
    monkeypatch.setitem(record_writer.REGISTERED_FACTORIES, "gs", events)
    reader, writer = array_record_module.ArrayRecordReader, array_record_module.ArrayRecordWriter

    def local_writer(path, *options):
        if "://" in path:
            raise RuntimeError("ArrayRecord cannot write to a bucket")
        return writer(path, *options)

    monkeypatch.setattr(array_record_module, "ArrayRecordReader", lambda path, **more: reader(local(path), **more))
    monkeypatch.setattr(array_record_module, "ArrayRecordWriter", local_writer)
