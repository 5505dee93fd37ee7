import dataclasses
import functools
import hashlib
import http.server
import subprocess
import threading
import zipfile

import h5py
import numpy as np
import pytest
from helpers import flags, own_data, random_rows, room_for

from caem_jax import files
from caem_jax.data import benchmarks, downloads
from caem_jax.data.downloads import RemoteFile, fetch
from caem_jax.errors import CaemError


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The address of a loopback server for tmp_path/served."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "data"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_annotations_and_glove_download_once(caem, server, write, tmp_path, monkeypatch):
    own = own_data(tmp_path / "own")
    table = write("served/train.csv", own["data.annotations"].read_bytes())
    with zipfile.ZipFile(tmp_path / "served" / "glove.zip", "w") as archive:
        archive.write(own["data.word_vectors"], "glove.txt")
    remote = RemoteFile(f"{server}/train.csv", hashlib.sha256(table.read_bytes()).hexdigest())
    monkeypatch.setitem(
        benchmarks.BENCHMARKS, "anet_cd", dataclasses.replace(benchmarks.BENCHMARKS["anet_cd"], annotations=(remote,))
    )
    monkeypatch.setattr(benchmarks, "GLOVE", RemoteFile(f"{server}/glove.zip"))

    message = caem("--config=configs/anet_cd.py", status=2).err
    manual = tmp_path / "data" / "downloads" / "manual"
    assert (
        "sub_activitynet_v1-3.c3d.hdf5" in message
        and "github.com/microsoft/VideoX" in message
        and str(manual) in message
    )
    assert "--config=charades_cd:small,aligned,clip" in message and "--config=demo" in message
    assert not (tmp_path / "data").exists()

    write(manual / "sub_activitynet_v1-3.c3d.hdf5", own["data.features"].read_bytes())
    assert caem("check", "--config=anet_cd").err.count("Downloading") == 2
    assert "Downloading" not in caem("check", "--config=anet_cd").err


def test_a_git_blob_id_serves_as_a_checksum(server, write, tmp_path):
    write("served/a.txt", "hello\n")
    remote = RemoteFile(f"{server}/a.txt", git_blob="ce013625030ba8dba906f756967f9e9ca394464a")
    assert fetch(remote, files.Path(tmp_path / "got"), "key").read_text() == "hello\n"


@pytest.mark.parametrize(
    ("name", "content", "sha256", "message"),
    [
        ("a.json", "{}", "00", "checksum"),
        ("a.zip", "<html>", "", "web page"),
        ("a.zip", "PK", "", "zip"),
        ("a.json", None, "", "404"),
    ],
)
def test_a_bad_download_is_not_kept(server, write, tmp_path, name, content, sha256, message):
    write(f"served/{name if content else 'other'}", content or "")
    with pytest.raises(CaemError, match=f"{name}.*{message}"):
        fetch(RemoteFile(f"{server}/{name}", sha256), files.Path(tmp_path / "got"), "key")
    assert not [path for path in (tmp_path / "got").iterdir() if path.suffix != ".lock"]


@pytest.fixture
def published(server, tmp_path, monkeypatch):
    """The archive that GitHub would make of a repository with the CLIP subset's layout, and made-up rows."""
    repository = tmp_path / "repository"
    (repository / downloads.CLIP_FOLDER).mkdir(parents=True)
    (repository / "README.md").write_text("Another file.")
    for number in range(10):
        path = repository / downloads.CLIP_FOLDER / f"v{number}__ViT-B_32__fps_1.npz"
        np.savez(path, frame_timestamps=np.arange(10.0), image_embeddings=random_rows(10, 6, number))

    def git(*words):
        return subprocess.run(["git", "-C", repository, *words], capture_output=True, check=True).stdout

    git("init")
    git("add", ".")
    tree = git("write-tree").decode().strip()
    archive = tmp_path / "served" / "archive" / f"{downloads.CLIP_COMMIT}.tar.gz"
    archive.parent.mkdir(parents=True)
    archive.write_bytes(git("archive", "--format=tar.gz", f"--prefix=name-{downloads.CLIP_COMMIT}/", tree))
    monkeypatch.setattr(downloads, "CLIP_REPOSITORY", server)
    monkeypatch.setattr(
        downloads, "CLIP_GIT_TREE", git("rev-parse", f"{tree}:{downloads.CLIP_FOLDER}").decode().strip()
    )
    return archive


@pytest.fixture
def check_clip_subset(caem, tmp_path):
    own = own_data(tmp_path / "own") | {"data.features": "", "data.text_encoder": ""}
    return functools.partial(caem, "check", "--config=charades_cd:small,clip", *flags(own))


def test_the_clip_subset_says_what_it_is_and_downloads_once(published, check_clip_subset, tmp_path):
    first_line = check_clip_subset().err.splitlines()[0]
    assert "CLIP subset" in first_line and "79 MB" in first_line and "no licence" in first_line
    with h5py.File(tmp_path / "data" / "downloads" / downloads.CLIP_NAME) as features:
        assert len(features) == 10
        np.testing.assert_array_equal(features["v3"], random_rows(10, 6, 3))
    published.unlink()
    assert "Fetching" not in check_clip_subset().err


@pytest.mark.parametrize("fault", ["cut short", "garbled", "other files"])
def test_a_broken_clip_subset_is_never_used_and_starts_again(published, check_clip_subset, tmp_path, fault):
    whole = published.read_bytes()
    with pytest.MonkeyPatch.context() as patch:
        if fault == "other files":
            patch.setattr(downloads, "CLIP_GIT_TREE", "0" * 40)
        else:
            published.write_bytes(whole[:2000] + (b"" if fault == "cut short" else b"?" * 50 + whole[2050:]))
        assert "is damaged" in check_clip_subset(status=2).err
    assert not files.visible_files(tmp_path / "data" / "downloads")
    published.write_bytes(whole)
    assert "6 wide" in check_clip_subset().out


def test_the_clip_subset_is_of_charades_alone(caem):
    assert "charades_cd:small,clip" in caem("--config=anet_cd:clip", status=2).err


@pytest.mark.parametrize("step", ["download", "repack"])
def test_a_full_disk_is_not_blamed_on_the_server_and_leaves_no_features(published, write, tmp_path, step):
    folder = files.Path(tmp_path / "got")
    kept = [write(f"got/{published.name}", published.read_bytes())] if step == "repack" else []
    with pytest.raises(OSError, match="File too large"), room_for(2000):
        downloads.ensure_clip_subset(folder)
    assert files.visible_files(folder) == kept
