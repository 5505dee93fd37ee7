"""Only damage sets a checkpoint aside."""

import errno
import json
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from caem_jax import devices, files
from caem_jax.errors import CaemError
from caem_jax.storage.checkpoints import Checkpoints


def arrays_of(step):
    values = np.random.default_rng(step).random((64, 64), np.float32)
    return jax.device_put({"weights": values}, devices.Placement(8).replicated)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with Checkpoints(files.Path(folder := tmp_path_factory.mktemp("saved"))) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, arrays_of(step), {"step": step})
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "checkpoints")


def resumed_step(folder):
    with Checkpoints(files.Path(folder)) as checkpoints:
        arrays, record = checkpoints.restore_newest(
            devices.with_shardings(arrays_of(0), devices.Placement(8).replicated)
        )
    np.testing.assert_array_equal(arrays["weights"], arrays_of(record["step"])["weights"])
    return record["step"]


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_one_file_is_harmless_or_sets_the_checkpoint_aside(saved, tmp_path, damage):
    steps = set()
    for index, path in enumerate(path for path in (saved / "2").rglob("*") if path.is_file()):
        folder = shutil.copytree(saved, tmp_path / str(index) / "checkpoints")
        DAMAGE[damage](folder / path.relative_to(saved))
        steps.add(step := resumed_step(folder))
        assert len(list(folder.parent.glob("damaged_checkpoints/2_*"))) == (step == 1)
    assert 1 in steps


def from_tensorstore(message):
    error = Exception("Encountered error while reading array index")
    error.__cause__ = ValueError(message)
    return error


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        TimeoutError("Timed out"),
        OSError(errno.EIO, "Input/output error"),
        PermissionError(errno.EACCES, "Permission denied"),
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"),
        from_tensorstore("UNAVAILABLE: The service is down"),
        from_tensorstore("PERMISSION_DENIED: Error reading"),
    ],
    ids=repr,
)
def test_an_error_that_is_not_damage_leaves_the_checkpoint_in_place(folder, monkeypatch, error):
    restore = ocp.CheckpointManager.restore

    def fail_at_the_newest(manager, step, **options):
        if step == 2:
            raise error
        return restore(manager, step, **options)

    with monkeypatch.context() as patch, pytest.raises(CaemError, match=r"Could not read .*2 .*left as it is"):
        patch.setattr(ocp.CheckpointManager, "restore", fail_at_the_newest)
        resumed_step(folder)
    assert resumed_step(folder) == 2


def test_a_checkpoint_of_a_newer_release_is_refused_and_kept(folder):
    record = folder / "2" / "record" / "metadata"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    with pytest.raises(CaemError, match="Upgrade"):
        resumed_step(folder)
    assert record.exists()
