"""Real CLIP ViT-B/32 features of 1,334 Charades videos, fetched from their publisher's repository."""

import hashlib
import io
import logging
import posixpath
import tarfile
import zlib

import h5py
import numpy as np

from caem_jax import files
from caem_jax.data import download
from caem_jax.errors import CaemError

logger = logging.getLogger(__name__)

REPOSITORY = "https://github.com/some-1-else/video-moment-retrieval"
COMMIT = "488fdf2644032e519f129626bd4f01c26e67c1d0"
FOLDER = "results/charades_sta_full_test_clip/embeddings"
# GitHub packs an archive anew for each request, so its bytes may change. This id pins every file of the folder.
GIT_TREE = "4760f82906e72e052ea87d076bfd35c7939d9e18"
NAME = "charades_clip_b32_1fps.hdf5"


def ensure_clip_subset(downloads: files.Path) -> files.Path:
    """The subset as one HDF5 file, which exists only once all of it has been checked."""
    target = downloads / NAME
    with files.locked(downloads / f".{NAME}.lock"):
        if target.exists():
            return target
        logger.info(
            "Fetching the CLIP subset of Charades once: features of 1,334 videos, 79 MB, from %s. "
            "Its publisher states no licence. Charades' own allows research and evaluation, and no passing on.",
            REPOSITORY,
        )
        remote = download.Remote(f"{REPOSITORY}/archive/{COMMIT}.tar.gz")
        archive = download.fetch(remote, downloads, "data.features")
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
            if member.isfile() and folder.endswith(f"/{FOLDER}") and (stream := members.extractfile(member)):
                contents[name] = stream.read()
    if git_tree_id(contents) != GIT_TREE:
        raise ValueError("its checksum is not the published folder's")
    return contents


def _write_features(contents: dict[str, bytes], target: files.Path) -> None:
    with files.atomic_local_file(target) as partial, h5py.File(partial, "w") as features:
        for name, content in contents.items():
            video = name.partition("__")[0]
            features[video] = np.load(io.BytesIO(content))["image_embeddings"]
