"""A limit on the size of files stands for a full disk. Each writer must fail by its output's name, and lose nothing."""

import errno
import os

import numpy as np
import pytest
from helpers import room_for

from caem_jax import files, tensors


def write_folder(path, _):
    with files.atomic_folder(path) as partial:
        (partial / "part").write_bytes(b"x" * 5000)


def write_clip(path, video):
    from caem_jax.search.media import cut

    cut.write_clip(video, path)


def write_results(path, video):
    from caem_jax.search import results
    from caem_jax.search.query.matches import Match

    results.write_results(path, {"red": [Match(str(video), 0, 1, 0.5, "id")]})


WRITERS = {
    "a.json": (None, lambda path, _: files.write_json(path, list(range(100)))),
    "a.safetensors": (None, lambda path, _: tensors.save(files.Path(path), {"a": np.ones(9000)})),
    "folder": (None, write_folder),
    "a.pt": ("torch", lambda path, _: tensors.save_torch(path, {"a": np.ones(9000)})),
    "a.mp4": ("av", write_clip),
    **{f"a.{suffix}": ("av", write_results) for suffix in ("csv", "vtt", "edl")},
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_does_not_fit_is_named_and_the_old_one_stays(name, tmp_path):
    extra, write = WRITERS[name]
    video = tmp_path / "source.mp4"
    if extra:
        pytest.importorskip(extra)
    if extra == "av":
        from made_up_videos import write_scenes

        write_scenes(video, [("white", 1)], sound="aac")
    write(path := tmp_path / "out" / name, video)
    file = path / "part" if path.is_dir() else path
    whole = file.read_bytes()
    for missing in (1, 100, len(whole) // 2, len(whole)):
        with pytest.raises(OSError) as failure, room_for(len(whole) - min(missing, len(whole))):
            write(path, video)
        assert (failure.value.errno, failure.value.filename) == (errno.EFBIG, str(path))
        assert file.read_bytes() == whole and os.listdir(path.parent) == [name]
