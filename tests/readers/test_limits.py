"""A file past a limit is refused before it is loaded."""

import zipfile

import numpy as np
import pytest

from caem_jax.errors import CaemError
from caem_jax.readers.annotations import read_annotations
from caem_jax.readers.features import Features


@pytest.mark.parametrize(
    ("opening", "record"),
    [("[", '{"a":1},'), ("[", '["a"],'), ("[", '"a",'), ('{"annotations":[', "{},"), ("a,b\n", "xxxxx")],
)
def test_too_many_records_or_too_long_a_line(write, opening, record):
    with pytest.raises(CaemError, match=r"limit of [15],000,000"):
        read_annotations(write("big", opening + record * 5_000_002))


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_an_arrays_size_is_read_from_its_header(tmp_path, name):
    with open(tmp_path / "header", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f2", "fortran_order": False, "shape": (1 << 21, 513)})
    if name == "a.npz":
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.write(tmp_path / "header", "features.npy")
    else:
        (tmp_path / "header").rename(tmp_path / name)
    with pytest.raises(CaemError, match="over the limit"), Features([tmp_path]) as features:
        features.read("a")
