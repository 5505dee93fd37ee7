"""The package as users install it: far from the checkout, and with no constraints. The tests share one environment.

CAEM_TEST_PYTHON names its interpreter.
"""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, TINY, example_blocks, flags, logged_losses, random_rows

pytestmark = pytest.mark.slow


class Home:
    """A user's folder, whose environment has the wheel and no extra."""

    def __init__(self, folder):
        self.folder, self.program = folder, folder / "env" / "bin" / "caem"
        # Only the modules that are used get compiled, once. The newest XLA may have dropped a flag of the others.
        self.environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        self.environment["PYTHONPATH"] = str(ROOT / "tests" / "child_processes")
        self.environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
        self.uv("build", "--wheel", "--python", sys.executable, "--out-dir=dist", ROOT)
        self.uv("venv", "--python", os.environ.get("CAEM_TEST_PYTHON") or sys.executable, "env")
        (self.wheel,) = folder.glob("dist/*.whl")
        self.install(self.wheel)

    def run(self, *command, status=0):
        result = subprocess.run(command, cwd=self.folder, env=self.environment, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result

    def uv(self, *words):
        return self.run(sys.executable, "-m", "uv", *words)

    def install(self, *what):
        self.uv("pip", "install", "--python=env", *what)

    def caem(self, *words, status=0):
        return self.run(self.program, *words, status=status)

    def git_url(self):
        """A repository of the checkout's files as they are now, committed or not."""
        wanted = ("caem_jax", "configs", "pyproject.toml", "README.md", "LICENSE", ".gitignore")
        git = ["git", "--git-dir=repository/.git", f"--work-tree={ROOT}", "-c", "user.name=t", "-c", "user.email=t@t"]
        self.run("git", "init", "repository")
        self.run(*git, "add", *(ROOT / name for name in wanted))
        self.run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=all")
        return f"git+{(self.folder / 'repository').as_uri()}"


@pytest.fixture(scope="module")
def home(tmp_path_factory, private_folders):
    return Home(tmp_path_factory.mktemp("home"))


@pytest.fixture
def without_extras(home):
    if list(home.folder.glob("env/lib/*/site-packages/av")):
        home.uv("pip", "uninstall", "--python=env", "av", "fastapi")
    return home


def test_the_wheel_runs_the_main_job_and_names_the_extras_that_it_lacks(without_extras):
    home = without_extras
    assert "Answer:" in home.caem("--config=demo", *flags(TINY)).stdout
    run, split = "runs/demo", "test_ood.jsonl"
    scored = home.caem(
        "score", f"--annotations={run}/truth/{split}", f"--predictions={run}/predictions/{split}", "--json"
    )
    evaluated = json.loads(home.caem("evaluate", f"--model={run}", "--json").stdout)["splits"]["test_ood"]
    assert json.loads(scored.stdout)["mIoU"] == pytest.approx(evaluated["mIoU"], abs=0.01)
    home.caem("export", f"--model={run}", "--format=stablehlo", "--output=demo.stablehlo")
    assert "sub_activitynet_v1-3.c3d.hdf5" in home.caem("--config=anet_cd:small", status=2).stderr
    (home.folder / "empty").mkdir()
    (home.folder / "empty" / "a.mp4").touch()
    for extra, *command in [("video", "extract", "--output=f.h5"), ("video", "search", "red"), ("web", "serve")]:
        assert f'pip install ".[{extra}]"' in home.caem(*command, "--videos=empty", status=2).stderr
    assert not list(home.folder.glob("env/lib/*/site-packages/tensorflow"))


def test_one_file_adds_a_backbone_a_loss_and_an_augmentation(home):
    source, mine = "\n\n".join(example_blocks("extending.md", "python")), home.folder / "my_idea.py"
    mine.write_text(source)
    settings = ["--config=my_idea.py", *flags(TINY)]
    run = home.folder / "sweep" / "my_idea" / "full" / "seed_0"
    home.caem("sweep", *settings, "--grid=options.Crop.most=0.8", "--seeds=0", "--workdir=sweep", "--index=0")
    losses = logged_losses(run)
    assert "same_length" in (run / "log.jsonl").read_text()

    (run / "metrics.json").unlink()
    shutil.rmtree(run / "checkpoints" / "12")
    assert "Resuming" in home.caem("train", *settings, f"--workdir={run}").stderr
    assert logged_losses(run) == losses

    np.save(home.folder / "video.npy", random_rows(20))
    ask = ["--features=video.npy", "--duration=20", "--query=the door", "--config.model.backbone=my_idea.py:ConvNet"]
    best = json.loads(home.caem("predict", f"--model={run}", *ask, "--json").stdout)[0]
    assert 0 <= best["start"] < best["end"] <= 20


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_search_gives_playable_clips_and_serve_its_page(home, origin, tmp_path):
    pytest.importorskip("fastapi", reason="needs the web extra")
    from made_up_videos import colour_of, write_colour_encoder
    from serving import TOKEN, client_of, until, write_videos

    from caem_jax.search.media.cut import plays_in_browsers
    from caem_jax.video.decode import FrameReader

    url = home.wheel.as_uri() if origin == "wheel" else home.git_url()
    home.install(
        "--reinstall-package=caem-jax", f"caem-jax[web] @ {url}", *(["transformers>=5"] if origin == "git" else [])
    )
    videos, encoder = write_videos(tmp_path / "videos"), write_colour_encoder(tmp_path / "encoder")
    library = [f"--videos={videos}", f"--encoder={encoder}", f"--index={tmp_path / 'index'}"]
    home.caem("search", "red", *library, "--top_k=1", f"--clips={tmp_path / 'clips'}")
    (clip,) = (tmp_path / "clips").iterdir()
    assert plays_in_browsers(clip) and [colour_of(frame) for frame in FrameReader(clip, 1)] == ["red"] * 3

    assert "3 extracted" in home.caem("extract", *library, f"--output={tmp_path / 'features.hdf5'}").stdout

    command, options = [home.program, "serve", *library, "--port=0"], {"cwd": home.folder}
    options["env"] = home.environment | {"CAEM_TOKEN": TOKEN}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as server:
        try:
            with client_of(re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())[0]) as client:
                static = ROOT / "caem_jax" / "web" / "static"
                assert client.get("/").content == (static / "index.html").read_bytes()
                for file in static.rglob("*.*"):
                    assert client.get(f"/static/{file.relative_to(static)}").content == file.read_bytes()
                until(lambda: client.get("/api/status").json()["indexing"]["videos"] == 3)
                assert client.get("/api/search?q=red").json()[0]["video"] == "day1/cam.mp4"
        finally:
            server.terminate()
