import dataclasses
import functools
import hashlib
import http.server
import threading
import zipfile

import pytest
from helpers import own_data

from caem_jax import files
from caem_jax.data import benchmarks
from caem_jax.data.download import Remote, fetch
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
    remote = Remote(f"{server}/train.csv", hashlib.sha256(table.read_bytes()).hexdigest())
    monkeypatch.setitem(
        benchmarks.BENCHMARKS, "anet_cd", dataclasses.replace(benchmarks.BENCHMARKS["anet_cd"], annotations=(remote,))
    )
    monkeypatch.setattr(benchmarks, "GLOVE", Remote(f"{server}/glove.zip"))

    message = caem("--config=configs/anet_cd.py", status=2).err
    manual = tmp_path / "data" / "downloads" / "manual"
    assert (
        "sub_activitynet_v1-3.c3d.hdf5" in message
        and "github.com/microsoft/VideoX" in message
        and str(manual) in message
    )
    assert not (tmp_path / "data").exists()

    write(manual / "sub_activitynet_v1-3.c3d.hdf5", own["data.features"].read_bytes())
    assert caem("check", "--config=anet_cd").err.count("Downloading") == 2
    assert "Downloading" not in caem("check", "--config=anet_cd").err


def test_a_git_blob_id_serves_as_a_checksum(server, write, tmp_path):
    write("served/a.txt", "hello\n")
    remote = Remote(f"{server}/a.txt", git_blob="ce013625030ba8dba906f756967f9e9ca394464a")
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
        fetch(Remote(f"{server}/{name}", sha256), files.Path(tmp_path / "got"), "key")
    assert not [path for path in (tmp_path / "got").iterdir() if path.suffix != ".lock"]
