import ast
import errno
import pickle
import textwrap

import h5py
import numpy as np
import pytest
from helpers import random_rows, write_hdf5

from caem_jax.data.corpus import scan_features
from caem_jax.errors import CaemError
from caem_jax.readers import stores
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


def read(*paths, video="a", **options):
    with Features(paths, **options) as features:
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


def test_rgb_and_flow_are_joined_or_chosen(tmp_path):
    path = write_hdf5(tmp_path / "f.h5", {"a/i3d/flow": -ROWS[:6], "a/i3d/rgb": ROWS, "a/times": np.arange(7)})
    with Features([path]) as features:
        np.testing.assert_allclose(features.read("a"), np.hstack([unit_rows(ROWS[:6]), -unit_rows(ROWS[:6])]))
        assert "i3d/rgb and i3d/flow" in scan_features(features, ["a"]).notes[0]
    np.testing.assert_array_equal(read(path, arrays="flow"), -ROWS[:6])


def test_other_arrays_are_never_joined_unasked(tmp_path):
    np.savez(tmp_path / "a.npz", clip=ROWS, logits=ROWS + 1)
    with pytest.raises(CaemError, match=r"clip, logits.*feature_arrays=clip"):
        read(tmp_path)
    assert read(tmp_path, arrays="clip,logits").shape == (7, 8)


@pytest.mark.parametrize("name", ["all.pt", "all.npz"])
def test_one_file_of_many_videos(tmp_path, name):
    if name == "all.npz":
        np.savez(tmp_path / name, a=ROWS, b=-ROWS)
    else:
        torch = pytest.importorskip("torch", reason="needs the torch extra")
        torch.save({"a": {"features": torch.tensor(ROWS)}, 7: {"features": torch.tensor(-ROWS)}}, tmp_path / name)
    np.testing.assert_array_equal(read(tmp_path / name), ROWS)


@pytest.mark.parametrize("store", ["hdf5", "folder"])
def test_videos_of_subfolders_are_found_by_their_paths(tmp_path, store):
    arrays = {"cam": ROWS, "day1/cam": ROWS + 1, "day2/am/cam": ROWS + 2, "day2/door": ROWS + 3}
    if store == "hdf5":
        with h5py.File(write_hdf5(tmp_path / "f.h5", arrays), "a") as file:
            for name in arrays:
                file[name].attrs["duration"] = len(name)
    for name, rows in arrays.items() if store == "folder" else ():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / f"{name}.npy", rows)
    with Features([tmp_path]) as features:
        assert sorted(features.videos) == list(arrays) and "day3/door.mp4" not in features
        for name, rows in arrays.items():
            for video in (name, f"{name}.mp4", f"/data/{name}.mp4"):
                np.testing.assert_array_equal(features.read(video), rows)
        assert store == "folder" or features.durations() == {name: len(name) for name in arrays}


def test_videos_of_two_folders_cannot_share_one_file(tmp_path):
    np.save(tmp_path / "clip0.npy", ROWS)
    with Features([tmp_path]) as features:
        assert scan_features(features, ["day1/clip0.mp4", "day1/clip0"]).width == 4
        with pytest.raises(CaemError, match=r"day1/clip0\.mp4 and day2/clip0\.mp4 would both use clip0"):
            scan_features(features, ["day1/clip0.mp4", "day2/clip0.mp4"])


@pytest.mark.parametrize("kind", ["link", "nested link", "virtual"])
def test_rewriting_a_shard_changes_the_signature(tmp_path, kind):
    write_hdf5(tmp_path / "shard.h5", {"rows": ROWS})
    with h5py.File(tmp_path / "all.h5", "w") as file:
        if kind == "virtual":
            layout = h5py.VirtualLayout(ROWS.shape, ROWS.dtype)
            layout[:] = h5py.VirtualSource("shard.h5", "rows", ROWS.shape)
            file.create_virtual_dataset("a", layout)
        else:
            file["a" if kind == "link" else "a/features"] = h5py.ExternalLink("shard.h5", "rows")

    def state():
        with Features([tmp_path / "all.h5"]) as features:
            return features.signature(), scan_features(features, ["a"]).fingerprint

    before = state()
    assert state() == before
    write_hdf5(tmp_path / "new.h5", {"rows": ROWS + 1}).replace(tmp_path / "shard.h5")
    assert all(old != new for old, new in zip(before, state(), strict=True))


def scan(tmp_path, arrays, **options):
    with Features([write_hdf5(tmp_path / "f.h5", arrays)], **options) as features:
        return scan_features(features, arrays)


def test_padding_to_one_length_is_cut_and_other_zeros_are_named(tmp_path):
    padded = scan(tmp_path, {"a": np.pad(ROWS[:3], ((0, 4), (0, 0))), "b": ROWS})
    assert padded.rows == {"a": 3, "b": 7} and "1 videos are padded" in padded.notes[0]
    kept = scan(tmp_path, {"a": np.pad(ROWS[:3], ((0, 2), (0, 0))), "b": ROWS})
    assert kept.rows == {"a": 5, "b": 7} and "rows of zeros (a)" in kept.notes[0]
    assert (
        "repeating a row (a)" in scan(tmp_path, {"a": np.pad(ROWS[:3], ((0, 4), (0, 0)), "edge"), "b": ROWS}).notes[0]
    )


def test_transposed_arrays_are_named_and_can_be_turned(tmp_path):
    assert "may be transposed" in scan(tmp_path, {"a": random_rows(512, 20), "b": random_rows(512, 20)}).notes[0]
    uneven = {"a": random_rows(512, 20), "b": random_rows(512, 30)}
    with pytest.raises(CaemError, match="transpose_features"):
        scan(tmp_path, uneven)
    turned = scan(tmp_path, uneven, transpose=True)
    assert (turned.width, turned.rows, turned.notes) == (512, {"a": 20, "b": 30}, [])
    assert not scan(tmp_path, {"a": random_rows(256, 500), "b": random_rows(256, 500)}).notes


@pytest.mark.parametrize("kind", ["one file", "as Python 2 wrote it", "a folder", "inside a .npy file"])
def test_the_advice_for_pickles_converts_them(write, tmp_path, monkeypatch, kind):
    path = write("all.bin", pickle.dumps({"a": ROWS}, 0 if "Python 2" in kind else None))
    if kind == "a folder":
        path = write("p/a.pkl", pickle.dumps(ROWS)).parent
    elif ".npy" in kind:
        np.save(path := tmp_path / "all.npy", {"a": ROWS})
    with pytest.raises(CaemError, match="is pickled") as refusal:
        read(path)
    monkeypatch.chdir(tmp_path)
    exec(textwrap.dedent(str(refusal.value).partition("\n")[2]), {})
    np.testing.assert_array_equal(read(tmp_path / "features"), ROWS)


def test_lmdb_is_named(write):
    database = write("db/data.mdb", bytes(16) + b"\xde\xc0\xef\xbe")
    for path in (database, database.parent):
        with pytest.raises(CaemError, match=r"LMDB.*Convert it"):
            read(path)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize(("dtype", "order"), [("<f4", "C"), (">f8", "F"), ("<f2", "F"), ("u1", "C"), (">i2", "C")])
def test_npy_files_are_read_without_ast_which_threads_cannot_share(tmp_path, monkeypatch, version, dtype, order):
    rows = np.arange(12).reshape(4, 3).astype(dtype, order=order)
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, rows, version)
    np.savez_compressed(tmp_path / "b.npz", features=rows, records=np.zeros(2, "f4,O"))
    with monkeypatch.context() as patch:
        patch.delattr(ast, "parse")
        found = [read(tmp_path, video=video) for video in "ab"]
    np.testing.assert_array_equal(found, [rows, rows])


def test_every_flipped_byte_or_cut_of_an_archive_is_harmless_or_named(tmp_path):
    np.savez_compressed(path := tmp_path / "a.npz", features=ROWS)
    whole = path.read_bytes()
    for at in range(len(whole)):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :]):
            path.write_bytes(content)
            try:
                np.testing.assert_array_equal(read(tmp_path), ROWS)
            except CaemError as error:
                assert str(path) in str(error)


@pytest.mark.parametrize(
    "error", [SystemError(), MemoryError(), TimeoutError(), OSError(errno.EMFILE, "Too many open files")], ids=repr
)
def test_a_fault_of_the_machine_is_not_blamed_on_the_file(tmp_path, monkeypatch, error):
    def fail(*_):
        raise error

    np.save(tmp_path / "a.npy", ROWS)
    monkeypatch.setattr(stores.StoredArray, "load", fail)
    with pytest.raises(type(error)):
        read(tmp_path)
