import numpy as np
import pytest
from helpers import random_rows, write_hdf5

from caem_jax.errors import CaemError
from caem_jax.readers.features import Features, unit_rows

ROWS = random_rows(7, 4).astype(np.float16).astype(np.float32)


def save_torch(folder):
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    torch.save(torch.tensor(ROWS), folder / "a.pt")


LAYOUTS = {
    "hdf5": lambda folder: write_hdf5(folder / "f.hdf5", {"a": ROWS.astype(np.float16)}),
    "c3d": lambda folder: write_hdf5(folder / "f.hdf5", {"v_a/c3d_features": ROWS.astype(np.float64)}),
    "npy": lambda folder: np.save(folder / "a.npy", ROWS[:, None, None]),
    "npz": lambda folder: np.savez(folder / "a.npz", features=ROWS, other=ROWS + 1),
    "only_matrix": lambda folder: np.savez(folder / "a__clip__fps_1.npz", clip=ROWS, times=np.arange(7)),
    "pt": save_torch,
}


def read(*paths, video="a"):
    with Features(paths) as features:
        return features.read(video)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_rows_among_stray_files(write, tmp_path, layout):
    for stray in ("._a.npy", ".DS_Store", "Thumbs.db", "notes.txt"):
        write(stray, "stray")
    np.testing.assert_array_equal(read(LAYOUTS[layout](tmp_path) or tmp_path, video="a.avi"), ROWS)


def test_streams_are_scaled_and_joined_unless_far_apart(tmp_path):
    rgb, flow, short = (write_hdf5(tmp_path / f"{n}.h5", {"a": 9 * ROWS[:n]}) for n in (7, 6, 3))
    np.testing.assert_allclose(read(rgb, flow), np.tile(unit_rows(ROWS[:6]), 2), atol=1e-6)
    with pytest.raises(CaemError, match="7 and 3 rows"):
        read(rgb, short)


def test_an_hdf5_file_cut_in_half_is_named(tmp_path):
    path = write_hdf5(tmp_path / "half.h5", {"a": random_rows(500)})
    path.write_bytes(path.read_bytes()[:30_000])
    with pytest.raises(CaemError, match=r"half\.h5 cannot be read"):
        read(path)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([{}], object), "cannot be read"),
        (np.ones((2, 3, 4)), "shape"),
        (np.ones((0, 4)), "shape"),
        (np.array([[1], [np.inf]]), "row 1"),
    ],
)
def test_bad_arrays_are_named(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(CaemError, match=f"a.npy.*{message}"):
        read(tmp_path)


def test_two_files_for_one_video_are_refused(tmp_path):
    LAYOUTS["npy"](tmp_path), LAYOUTS["npz"](tmp_path)
    with pytest.raises(CaemError, match=r"a\.npy, a\.npz"):
        read(tmp_path)
