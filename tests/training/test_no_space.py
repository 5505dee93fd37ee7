"""A full disk is never passed over, and costs no older file."""

import errno
import os

import pytest
from helpers import contents, tiny_settings, untrained_model

from caem_jax import files
from caem_jax.storage.model_folder import save_model
from caem_jax.storage.run_folder import RunFolder
from caem_jax.training import logs


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_log_that_cannot_be_closed_is_an_error_unless_another_came_first(tmp_path, monkeypatch):
    monkeypatch.setattr(logs.EventsWriter, "close", no_space)
    with pytest.raises(OSError) as raised, logs.RunLog(RunFolder(tmp_path), tiny_settings(), 0, active=True):
        pass
    assert raised.value.filename == f"The logs in {tmp_path}"
    with pytest.raises(KeyError), logs.RunLog(RunFolder(tmp_path), tiny_settings(), 0, active=True):
        raise KeyError


def test_a_model_among_other_files_stays_whole_if_its_successor_does_not_fit(tmp_path, monkeypatch):
    save_model(untrained_model(), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    monkeypatch.setattr(files, "write_json", no_space)
    with pytest.raises(OSError):
        save_model(untrained_model(overrides={"model.hidden": 8}), tmp_path)
    assert contents(tmp_path) == before
