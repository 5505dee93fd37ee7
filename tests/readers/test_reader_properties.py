"""Any input gives a result or our own error, never a traceback."""

import contextlib
import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.evaluation.scoring import score_report
from caem_jax.readers.annotations import read_annotations, read_durations, read_queries
from caem_jax.readers.features import Features
from caem_jax.readers.word_vectors import read_word_vectors

KEYS = (
    "qid vid query duration relevant_windows pred_relevant_windows results sentences timestamps timestamp start "
    "end fps num_frames a"
)
LINE = {
    "qid": 1,
    "vid": "a",
    "query": "x y",
    "duration": 9,
    "relevant_windows": [[1, 2]],
    "pred_relevant_windows": [[1, 2, 1]],
}
SAMPLES = [
    json.dumps(LINE) + "\n" + json.dumps(LINE | {"qid": 2}),
    json.dumps({"a": {"fps": 2, "num_frames": 9, "timestamps": [[1, 2]], "sentences": ["x y"]}}),
    json.dumps({"results": {"a": [{"sentence": "x y", "timestamp": [1, 2]}]}}),
    'video,start,end,query,duration\na,1,0:02.5,"x, y",9\n',
    "a 1 2##x y\n",
    "2 2\nx 1 2\ny 3 4\n",
]
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=6)
    | st.sampled_from(["a", "1,5", 2, 10**400])
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner),
    max_leaves=8,
)
junk = st.binary(max_size=3) | st.sampled_from(
    [b'"', b",", b"\n", b"[", b"}", b"-", b"e999", b"\\ud800", b"\t", b"\x0c", b"\xc2\xa0"]
)


def damaged(samples):
    def splice(sample, place, length, insert):
        place %= len(sample)
        return sample[:place] + insert + sample[place + length :]

    return st.builds(splice, st.sampled_from(samples), st.integers(0, 10_000), st.integers(0, 6), junk)


contents = (
    st.binary(max_size=40)
    | damaged([sample.encode() for sample in SAMPLES])
    | (values | st.builds(lambda key, value: LINE | {key: value}, st.sampled_from(list(LINE)), values)).map(
        lambda v: json.dumps(v).encode()
    )
)


def check_annotations(path):
    for query in read_annotations(path).queries:
        assert all(0 <= start < end and not end > query.duration for start, end in query.windows)


def check_predictions(path):
    (truth := path.with_name("truth.jsonl")).write_text(SAMPLES[0])
    assert 0 <= score_report(read_annotations(truth), [path])["mIoU"] <= 100


def check_vectors(path):
    assert np.isfinite(read_word_vectors(path, {"x"}, 5).vectors).all()


def check_queries(path):
    assert all(isinstance(query, str) for query in read_queries(path))


def check_durations(path):
    assert all(np.isfinite(duration) for duration in read_durations([path]).values())


@pytest.mark.parametrize("check", [check_annotations, check_predictions, check_vectors, check_queries, check_durations])
@settings(max_examples=250)
@given(content=contents)
def test_text_readers(write, check, content):
    path = files.Path(write("input", content))
    try:
        check(path)
    except CaemError as error:
        assert str(path) in str(error)


def saved_array(save):
    save(buffer := io.BytesIO(), np.ones((3, 2)))
    return buffer.getvalue()


@given(
    content=st.binary(max_size=40) | damaged([saved_array(np.save), saved_array(np.savez)]),
    suffix=st.sampled_from(["npy", "h5"]),
)
def test_the_feature_reader(write, content, suffix):
    with contextlib.suppress(CaemError), Features([write(f"a.{suffix}", content)]) as features:
        rows = features.read("a")
        assert rows.ndim == 2 and np.isfinite(rows).all()


@given(
    sentence=st.text("ab é,;\"'\t\n|#", max_size=12).map(lambda text: f"x{text}"),
    start=st.integers(0, 9999),
    separator=st.sampled_from(",;\t|"),
    order=st.permutations(range(4)),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    mark=st.sampled_from(".,"),
)
def test_a_table_reads_back_as_it_was_written(write, sentence, start, separator, order, encoding, mark):
    rows = [["video", "start", "end", "query"], ["007", f"{start / 100:.2f}".replace(".", mark), "100", sentence]]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([row[index] for index in order] for row in rows)
    named = encoding if encoding == "cp1252" else ""  # No guess can tell a random run of é from Hebrew.
    (query,) = read_annotations(write("t.csv", text.getvalue(), encoding), encoding=named).queries
    assert (query.video, query.sentence, query.windows) == ("007", " ".join(sentence.split()), ((start / 100, 100),))
