"""A made-up data set with a position bias, written as the files that a real one would have."""

import itertools
from typing import Any

import h5py
import numpy as np

from caem_jax import files

ANNOTATIONS, FEATURES, WORD_VECTORS = "annotations", "made_up_features.hdf5", "made_up_vectors.txt"
FEATURE_WIDTH, WORD_WIDTH = 32, 24
NOISE = 0.8
EARLY_ENDS_BY, LATE_STARTS_AT = 0.45, 0.55
ACTIONS = ("opens", "closes", "cleans")
THINGS = ("door", "window", "box", "cupboard")
PHRASINGS = ("a person {} the {}", "someone {} a {}", "the person slowly {} the {}")


def ensure_demo(videos: int, bias: float) -> files.Path:
    """The folder of the demo set with `videos` training videos, made on first use."""
    folder = files.data_dir() / "caem_cache" / f"demo_1_{videos}_{bias:g}"
    with files.locked(folder.with_name(f".{folder.name}.lock")):
        if not (folder / WORD_VECTORS).exists():
            write_demo(folder, videos, bias)
    return folder


def write_demo(folder: files.Path, videos: int, bias: float) -> None:
    """Each video shows one event early and another late, and its query names one of them.

    That is the early one with chance `bias` in train, val and test_iid, and never in test_ood.
    """
    random = np.random.default_rng(0)
    events = list(itertools.product(ACTIONS, THINGS))
    looks = {word: random.normal(size=FEATURE_WIDTH) for word in (*ACTIONS, *THINGS)}
    held_out = max(videos // 8, 4)
    sizes = {"train": videos, "val": held_out, "test_iid": held_out, "test_ood": held_out}

    def make_video(is_early: bool) -> tuple[np.ndarray, dict[str, Any]]:
        duration = round(random.uniform(24, 48), 2)
        instants = (np.arange(round(duration)) + 0.5) / round(duration)
        rows = 0.5 * random.normal(size=FEATURE_WIDTH) + NOISE * random.normal(size=(len(instants), FEATURE_WIDTH))
        # The two events share no word, so that a masked word leaves the query unambiguous.
        pair, shown = zip(random.permutation(ACTIONS), random.permutation(THINGS), strict=False), []
        for (low, high), event in zip(((0, EARLY_ENDS_BY), (LATE_STARTS_AT, 1)), pair, strict=False):
            length = random.uniform(0.15, 0.3)
            start = random.uniform(low, high - length)
            rows[(instants >= start) & (instants < start + length)] += 0.7 * (looks[event[0]] + looks[event[1]])
            span = [round(duration * start, 2), round(duration * (start + length), 2)]
            shown.append({"timestamps": [span], "sentences": [random.choice(PHRASINGS).format(*event)]})
        return rows.astype(np.float32), {"duration": duration} | shown[0 if is_early else 1]

    with (
        files.atomic_local_file(folder / FEATURES) as partial,
        h5py.File(partial, "w") as file,
    ):
        for split, count in sizes.items():
            entries = {}
            for index in range(count):
                name = f"made_up_{split}_{index}"
                file[name], entries[name] = make_video(random.random() < bias and split != "test_ood")
                file[name].attrs["duration"] = entries[name]["duration"]
            files.write_json(folder / ANNOTATIONS / f"{split}.json", entries)
    words = sorted({word for phrasing in PHRASINGS for event in events for word in phrasing.format(*event).split()})
    lines = (" ".join([word, *(f"{value:.4f}" for value in random.normal(size=WORD_WIDTH))]) for word in words)
    files.write_text(folder / WORD_VECTORS, "\n".join(lines) + "\n")
