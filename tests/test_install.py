import os
import subprocess
import sys

import pytest
from helpers import ROOT, TINY, flags


@pytest.mark.slow
def test_the_wheel_runs_the_main_job_far_from_the_checkout(tmp_path):
    def run(*command, check=True):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert not check or result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    run(sys.executable, "-m", "uv", "build", "--wheel", "--python", sys.executable, "--out-dir=dist", ROOT)
    run(sys.executable, "-m", "uv", "venv", "--python", sys.executable, "env")
    (wheel,) = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "uv", "pip", "install", "--python=env", "--constraint", ROOT / "requirements.txt", wheel)
    caem = tmp_path / "env" / "bin" / "caem"
    assert "Answer:" in run(caem, "--config=demo", *flags(TINY))
    assert "sub_activitynet_v1-3.c3d.hdf5" in run(caem, "--config=anet_cd:small", check=False)
    (tmp_path / "a.mp4").touch()
    assert 'pip install ".[video]"' in run(caem, "extract", "--videos=.", "--output=f.h5", check=False)
    assert not list(tmp_path.glob("env/lib/*/site-packages/tensorflow"))
