"""Downloads a file once and keeps it only if it is whole, and fetches the CLIP subset of Charades."""

import errno
import hashlib
import http.client
import io
import logging
import posixpath
import tarfile
import urllib.request
import zipfile
import zlib
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from caem_jax import files
from caem_jax.errors import CaemError, argument
from caem_jax.readers import text

logger = logging.getLogger(__name__)


class RemoteFile(NamedTuple):
    url: str
    sha256: str = ""
    git_blob: str = ""  # for a file known only by its id in its repository


def fetch(remote: RemoteFile, folder: files.Path, config_key: str) -> files.Path:
    target = folder / remote.url.rsplit("/", 1)[-1]
    if target.exists():
        return target
    with files.locked(folder / f".{target.name}.lock"):
        if target.exists():
            return target
        logger.info("Downloading %s", remote.url)
        try:
            with files.atomic_file(target) as partial:
                _copy(remote.url, partial)
                _verify(remote, partial)
        except (OSError, http.client.HTTPException, ValueError) as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise CaemError(
                f"Could not download {remote.url} ({error}). Get it by hand and save it as {target}, "
                f"or set {argument(config_key)}."
            ) from error
    return target


def _copy(url: str, target: files.Path) -> None:
    with urllib.request.urlopen(url, timeout=60) as response, target.open("wb") as file:
        expected = int(response.headers.get("Content-Length") or 0)
        received = 0
        with tqdm(total=expected or None, unit="B", unit_scale=True, delay=2, disable=None, leave=False) as bar:
            while chunk := response.read(1 << 20):
                if not received and text.is_web_page(chunk):
                    raise ValueError("the server sent a web page")
                file.write(chunk)
                received += len(chunk)
                bar.update(len(chunk))
    if received < expected:
        raise ValueError(f"only {received:,} of {expected:,} bytes arrived")


def checksum(remote: RemoteFile, path: files.Path) -> str:
    """The file's checksum of the kind that `remote` pins."""
    start = hashlib.sha256() if remote.sha256 else hashlib.sha1(b"blob %d\0" % files.size(path))
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: start).hexdigest()  # type: ignore[arg-type]


def _verify(remote: RemoteFile, path: files.Path) -> None:
    if pinned := remote.sha256 or remote.git_blob:
        if checksum(remote, path) != pinned:
            raise ValueError("its checksum is not the published file's")
    elif remote.url.endswith(".zip"):
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not a whole zip archive")


# The CLIP subset: real CLIP ViT-B/32 features of 1,334 Charades videos.
CLIP_REPOSITORY = "https://github.com/some-1-else/video-moment-retrieval"
CLIP_COMMIT = "488fdf2644032e519f129626bd4f01c26e67c1d0"
CLIP_FOLDER = "results/charades_sta_full_test_clip/embeddings"
# GitHub packs an archive anew for each request, so its bytes may change. This id pins every file of the folder.
CLIP_GIT_TREE = "4760f82906e72e052ea87d076bfd35c7939d9e18"
CLIP_NAME = "charades_clip_b32_1fps.hdf5"


def ensure_clip_subset(folder: files.Path) -> files.Path:
    """The subset as one HDF5 file, which exists only once all of it has been checked."""
    target = folder / CLIP_NAME
    with files.locked(folder / f".{CLIP_NAME}.lock"):
        if target.exists():
            return target
        logger.info(
            "Fetching the CLIP subset of Charades once: features of 1,334 videos, 79 MB, from %s. "
            "Its publisher states no licence. Charades' own allows research and evaluation, and no passing on.",
            CLIP_REPOSITORY,
        )
        remote = RemoteFile(f"{CLIP_REPOSITORY}/archive/{CLIP_COMMIT}.tar.gz")
        archive = fetch(remote, folder, "data.features")
        try:
            _write_features(_checked_files(archive), target)
        except (tarfile.TarError, zlib.error, EOFError, ValueError) as error:
            archive.unlink()
            raise CaemError(
                f"The download of {remote.url} is damaged ({error}), and has been removed. Run the command again."
            ) from error
        archive.unlink()
    return target


def git_tree_id(contents: dict[str, bytes]) -> str:
    """The id that git gives a folder of these plain files."""
    listing = b""
    for name, content in sorted(contents.items()):
        blob = hashlib.sha1(b"blob %d\0%s" % (len(content), content))
        listing += b"100644 %s\0%s" % (name.encode(), blob.digest())
    return hashlib.sha1(b"tree %d\0%s" % (len(listing), listing)).hexdigest()


def _checked_files(archive: files.Path) -> dict[str, bytes]:
    """The folder's files by name. Nothing is unpacked to the disk."""
    contents = {}
    with archive.open("rb") as file, tarfile.open(fileobj=file, mode="r|gz") as members:
        for member in members:
            folder, name = posixpath.split(member.name)
            if member.isfile() and folder.endswith(f"/{CLIP_FOLDER}") and (stream := members.extractfile(member)):
                contents[name] = stream.read()
    if git_tree_id(contents) != CLIP_GIT_TREE:
        raise ValueError("its checksum is not the published folder's")
    return contents


def _write_features(contents: dict[str, bytes], target: files.Path) -> None:
    import h5py  # `score` imports this module, and must start quickly.

    packed = io.BytesIO()  # Writing to the disk itself, h5py can swallow a full disk when it closes the file.
    with h5py.File(packed, "w") as features:
        for name, content in contents.items():
            video = name.partition("__")[0]
            features[video] = np.load(io.BytesIO(content))["image_embeddings"]
    files.write_bytes(target, packed.getvalue())
