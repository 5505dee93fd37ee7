import threading
import types

import pytest

pytest.importorskip("fastapi", reason="needs the web extra")

from caem_jax import CaemError, files
from caem_jax.web.training.job import TrainingJob


@pytest.mark.parametrize("is_closing", [True, False])
def test_a_training_that_ended_with_its_server_is_mentioned_once(is_closing, tmp_path, monkeypatch):
    job = TrainingJob(workdir := files.Path(tmp_path))
    begun = threading.Event()

    def train(*_):
        begun.set()
        job._cancelled.wait()
        raise CaemError("Cancelled.")

    monkeypatch.setattr(job, "_train", train)
    job.start(
        types.SimpleNamespace(videos=list), types.SimpleNamespace(supply=types.SimpleNamespace(enough=True), labels=[])
    )
    assert begun.wait(60) and TrainingJob(workdir).status.state == "idle"  # It is under way in another server.
    job.cancel(is_closing)
    assert ("was lost" in TrainingJob(workdir).status.message) == is_closing
    assert TrainingJob(workdir).status.state == "idle"
