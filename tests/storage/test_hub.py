"""Models on the hub, of which a server on loopback is the stand-in, and the card that an export writes."""

import dataclasses
import hashlib
import http.server
import json
import shutil
import threading

import huggingface_hub.constants
import numpy as np
import pytest
from helpers import FIXTURES, contents, random_rows, read_json, untrained_model

import caem_jax
from caem_jax.errors import CaemError
from caem_jax.storage.model_folder import read_saved_model, save_model

NAME = "hf://made/up"
SCORES = {"val": {"n": 1200, "mIoU": 41.239}, "test": {"n": 30, "mIoU": 7.5, "mAP": 20}}


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves /made/up/resolve/REVISION/FILE from the folder that `server.commits` has for the revision."""

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        revision, _, name = self.path.removeprefix("/made/up/resolve/").partition("/")
        commit = list(self.server.commits)[-1] if revision == "main" else revision
        self.server.asked.add(name)
        exists = commit in self.server.commits and (self.server.commits[commit] / name).is_file()
        content = (self.server.commits[commit] / name).read_bytes() if exists else b""
        self.send_response(200 if exists else 404)
        checksum = hashlib.sha256(content).hexdigest()
        for header in {"Content-Length": len(content), "ETag": f'"{checksum}"', "X-Repo-Commit": commit}.items():
            self.send_header(*header)
        self.end_headers()
        return content

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def model():
    notes = ["The data is made up."]
    return dataclasses.replace(untrained_model("", {"caf.enabled": False}), scores=SCORES, origin={"notes": notes})


@pytest.fixture
def folder(model, tmp_path):
    save_model(model, tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits = {"a" * 40: folder}
        server.asked = set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "*")
        huggingface_hub.close_session()  # It has read the proxies.
        yield server
        server.shutdown()
    huggingface_hub.close_session()


def edit(folder, change):
    change(stored := read_json(folder / "model.json"))
    (folder / "model.json").write_text(json.dumps(stored))


def test_a_model_on_the_hub_answers_as_its_folder_does_also_offline(caem, hub, folder, tmp_path, monkeypatch):
    np.save(tmp_path / "v.npy", random_rows(6))
    asked = ["predict", f"--features={tmp_path / 'v.npy'}", "--duration=30", "--query=w1 w2", "--json"]
    assert caem(*asked, f"--model={NAME}").out == caem(*asked, f"--model={folder}").out
    assert hub.asked == {"model.json", "weights.safetensors", "words.json", "words.safetensors"}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    caem("export", f"--model={NAME}", f"--output={tmp_path / 'copy'}")
    assert contents(folder).items() < contents(tmp_path / "copy").items()


def test_the_newest_commit_is_taken_unless_one_is_named(hub, model, tmp_path):
    assert read_saved_model(NAME).scores == SCORES
    save_model(dataclasses.replace(model, scores={}), tmp_path / "newer")
    hub.commits["b" * 40] = tmp_path / "newer"
    assert read_saved_model(NAME).scores == {} and read_saved_model(f"{NAME}@{'a' * 40}").scores == SCORES


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda at: (at / "words.json").write_text("[]"), r"words.json is damaged.*Delete .*models--made--up to fetch"),
        (lambda at: (at / "weights.safetensors").unlink(), "Could not download made/up"),
        (lambda at: (at / "model.json").unlink(), "Could not download made/up"),
        (lambda at: edit(at, lambda stored: stored["checksums"].pop("weights.safetensors")), "damaged or incomplete"),
        (lambda at: edit(at, lambda stored: stored.update(format_version=99)), "Upgrade caem-jax"),
        (lambda at: edit(at, lambda stored: stored.update(format_version=1)), "has no checksums"),
    ],
)
def test_a_damaged_model_is_refused(hub, folder, damage, message):
    damage(folder)
    with pytest.raises(CaemError, match=message):
        caem_jax.Grounder.load(NAME)


@pytest.mark.parametrize("name", ["hf://made", "hf://made/up/model", "hf://"])
def test_a_wrong_name_is_refused(caem, hub, tmp_path, name):
    assert "Write hf://OWNER/NAME" in caem("export", f"--model={name}", f"--output={tmp_path / 'x'}", status=2).err
    assert not hub.asked


@pytest.mark.parametrize(
    ("key", "path"),
    [
        ("model.backbone", "trap.py:Trap"),
        ("data.text_encoder", "trap:Trap"),
        ("data.benchmark", "trap:Trap"),
        ("loss.extra", "trap.py:Trap"),
    ],
)
def test_no_code_is_fetched_or_imported(hub, folder, tmp_path, monkeypatch, key, path):
    (folder / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    section, name = key.split(".")
    edit(folder, lambda stored: stored["config"][section].update({name: path}))
    edit(folder, lambda stored: stored["checksums"].update({"trap.py": "0"}))
    if key == "data.text_encoder":
        edit(folder, lambda stored: stored.update(text_encoder={"model": "Trap", "revision": "own"}))
    if key in ("model.backbone", "data.text_encoder"):
        with pytest.raises(CaemError, match="needs the class Trap"):
            caem_jax.Grounder.load(NAME)
    else:
        caem_jax.Grounder.load(NAME)  # Answering needs neither.
    caem_jax.export(NAME, tmp_path / "copy")
    assert not (tmp_path / "ran").exists() and "trap.py" not in hub.asked
    assert "not included | Trap |" in (tmp_path / "copy/README.md").read_text()


def test_the_card_gives_the_scores_the_features_and_the_limits(model, tmp_path):
    extractor = {"kind": "clip", "model": "/home/me/tower", "rows_per_second": 0.5}
    features = {"name": "<b>|x.h5", "extractor": extractor, "longest_video": 90}
    save_model(dataclasses.replace(model, features=features), tmp_path / "model")
    caem_jax.export(tmp_path / "model", tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert card.startswith("---\nlibrary_name: caem-jax\n") and "/home/me" not in card
    assert "| queries | 1,200 | 30 |\n| mIoU | 41.24 | 7.50 |\n| mAP |  | 20.00 |" in card
    parts = (r"| \<b\>\|x.h5, 32 wide |", "tower, with 0.5 rows", "| 90 s |", "seed 0", "is made up", "### Limits")
    assert all(part in card for part in parts)

    caem_jax.export(tmp_path / "model", tmp_path / "out", overrides={"eval.nms": 0.3})
    changed = (tmp_path / "out/README.md").read_text()
    assert "None were recorded" in changed and "41.24" not in changed


def test_a_card_that_someone_has_edited_stays(caem, tmp_path):
    model = shutil.copytree(FIXTURES / "format_1" / "model", tmp_path / "model")
    command = ["export", f"--model={model}", f"--output={tmp_path / 'out'}"]
    caem(*command)
    card = tmp_path / "out/README.md"
    card.write_text(mine := card.read_text() + "Licence: CC BY\n")
    assert "README.md is your own" in caem(*command, "--overwrite").err and card.read_text() == mine
