"""Writes a split of Charades-CD as the arrays that train_caem.py reads. Videos without features are left out.

python charades_arrays.py charades_train.json FEATURES.hdf5 GLOVE.txt train.npz
"""

import json
import pathlib
import re
import sys

import h5py
import numpy as np


def padded(arrays: list[np.ndarray]) -> np.ndarray:
    longest = max(map(len, arrays))
    return np.stack([np.pad(array, [(0, longest - len(array))] + [(0, 0)] * (array.ndim - 1)) for array in arrays])


def arrays_of(annotations: str, features: str, glove: str) -> dict[str, np.ndarray]:
    examples = []
    with h5py.File(features) as file:
        for name, video in json.loads(pathlib.Path(annotations).read_bytes()).items():
            for sentence, seconds in zip(video["sentences"], video["timestamps"], strict=True):
                moment = np.clip(np.float32(seconds) / video["video_duration"], 0, 1)
                if name in file and moment[0] < moment[1]:
                    examples.append((name, file[name][:], re.findall(r"[\w']+", sentence.lower()), moment))
    names, rows, sentences, moments = zip(*examples, strict=True)
    ids = {word: number for number, word in enumerate(sorted({word for words in sentences for word in words}))}
    vectors = np.zeros((len(ids), 300), np.float32)
    with open(glove, encoding="utf-8") as lines:
        for word, *values in (line.rstrip().rsplit(" ", 300) for line in lines):
            if word in ids:
                vectors[ids[word]] = values
    word_ids = padded([np.array([ids[word] for word in words]) for words in sentences])
    video_ids = np.unique(names, return_inverse=True)[1]
    return {
        "features": padded(list(rows)),
        "rows": np.array([len(video) for video in rows]),
        "words": vectors[word_ids],
        "word_counts": np.array([len(words) for words in sentences]),
        "moments": np.stack(moments),
        "word_ids": word_ids,
        "video_ids": video_ids,
        "event_ids": np.unique(np.column_stack([video_ids, moments]), axis=0, return_inverse=True)[1],
    }


if __name__ == "__main__":
    np.savez(sys.argv[4], **arrays_of(*sys.argv[1:4]))
