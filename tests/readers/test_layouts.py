"""Random moments, written in every layout and unit, read back the same."""

import ast
import json
import re
import shutil

import layout_writers as writers
import numpy as np
import pytest
from helpers import ROOT, json_lines
from hypothesis import given, settings
from hypothesis import strategies as st

from caem_jax.errors import CaemError
from caem_jax.evaluation.scoring import score_report
from caem_jax.readers.annotations import read_annotations, read_queries
from caem_jax.readers.table import guarded

PER_SECOND = {
    "": 1,
    "seconds": 1,
    "ms": 1000,
    "percent": 100 / 60,
    "fraction": 1 / 60,
    "frames:30000/1001": 30000 / 1001,
}
MOMENTS = [("a", 5, 20, "a door opens"), ("a", 30, 55, "it shuts again"), ("b", 10, 45, "a cat jumps")]


def moments(step=0.25):
    edges = st.lists(st.integers(int(5 / step), int(60 / step)), min_size=2, max_size=2, unique=True).map(sorted)
    drawn = st.lists(
        st.tuples(st.sampled_from(["007", "day1", "v_é"]), edges, st.text("ab é,;'", max_size=6)),
        min_size=1,
        max_size=5,
    )
    return drawn.map(
        lambda rows: [
            (video, a * step, b * step, " ".join(f"query {n} {words}".split()))
            for n, (video, (a, b), words) in enumerate(sorted(rows))
        ]
    )


def in_unit(moments, unit):
    return [(v, a * PER_SECOND[unit], b * PER_SECOND[unit], q) for v, a, b, q in moments]


def read(path, **options):
    lengths = dict.fromkeys(["007", "day1", "v_é", "a", "b"], writers.DURATION)
    return read_annotations(path, more_durations=lambda: lengths, **options)


def assert_holds(annotations, moments):
    queries = annotations.queries
    assert [(q.video, q.sentence, q.duration) for q in queries] == [(v, q, 60) for v, _, _, q in moments]
    np.testing.assert_allclose([q.windows for q in queries], [[m[1:3]] for m in moments], atol=1e-3)


@pytest.mark.parametrize("layout", writers.IN_ANY_UNIT)
@settings(max_examples=4)
@given(moments=moments())
def test_annotations_in_any_unit(write, layout, moments):
    for unit in PER_SECOND:
        assert_holds(read(write("labels", writers.IN_ANY_UNIT[layout](in_unit(moments, unit))), unit=unit), moments)


@pytest.mark.parametrize("layout", writers.IN_THEIR_OWN_UNIT)
@settings(max_examples=10)
@given(moments=moments(step=5))
def test_annotations_with_a_unit_of_their_own(write, layout, moments):
    writer, unit = writers.IN_THEIR_OWN_UNIT[layout]
    assert_holds(read(write("labels", writer(moments)), unit=unit), moments)


@pytest.mark.parametrize("suffix", writers.PER_VIDEO)
@settings(max_examples=10)
@given(moments=moments())
def test_a_folder_with_a_file_for_each_video(write, tmp_path, suffix, moments):
    shutil.rmtree(tmp_path / "cues", ignore_errors=True)
    for video, own in writers.by_video(moments).items():
        write(f"cues/{video}{suffix}", writers.PER_VIDEO[suffix](own))
    assert_holds(read(tmp_path / "cues"), moments)


@pytest.mark.parametrize("layout", writers.PREDICTIONS)
@settings(max_examples=3)
@given(moments=moments())
def test_predictions_in_any_unit(write, layout, moments):
    # Each true moment is the first half of its prediction, so a truth taken for the prediction cannot pass.
    truth = read(
        write("truth", writers.IN_ANY_UNIT["qvhighlights"]([(v, a, (a + b) / 2, q) for v, a, b, q in moments]))
    )
    for unit in PER_SECOND:
        path = write("predicted", writers.PREDICTIONS[layout](in_unit(moments, unit)))
        result = score_report(truth, path, prediction_unit=unit)
        assert (result["mIoU"], result["missing"]) == (pytest.approx(50, abs=0.05), 0)


UNKNOWN = {
    "flat": json_lines(*({"film": v, "what": q, "t0": a, "t1": b} for v, a, b, q in MOMENTS)),
    "wrapped": json.dumps(
        {"v": 2, "set": {"rows": [{"film": v, "x": {"what": q, "at": [a, b]}} for v, a, b, q in MOMENTS]}}
    ),
    "by_video": json.dumps(
        {v: {"gt": [{"what": q, "at": [a, b]} for a, b, q in own]} for v, own in writers.by_video(MOMENTS).items()}
    ),
    "positional": json.dumps([[q, v, a, b] for v, a, b, q in MOMENTS]),
    "table": writers.table(["Film", "Von (s)", "Bis (s)", "Was passiert"], MOMENTS, ";"),
    "only_the_times": writers.table(["video", "first", "last", "query"], MOMENTS),
    "times_in_a_list": json_lines(*({"video": v, "query": q, "when": [[a, b]]} for v, a, b, q in MOMENTS)),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_the_fields_that_a_refusal_suggests_read_the_file(write, name):
    with pytest.raises(CaemError, match="first row holds") as refusal:
        read(path := write("labels", UNKNOWN[name]))
    suggested = ast.literal_eval(re.search(r" fields=(.*) \(data.fields", str(refusal.value))[1])
    assert_holds(read(path, fields=suggested), MOMENTS)


@pytest.mark.parametrize(
    ("content", "fields"),
    [
        (writers.table(None, MOMENTS), "video=[0],start=[1],end=[2],query=[3]"),
        (writers.IN_ANY_UNIT["tvr"](MOMENTS), "video=vid_name,query=desc,start=ts[0],end=ts[1]"),
        (UNKNOWN["wrapped"], "rows=set.rows,video=film,query=x.what,windows=$.x.at"),
        (
            json.dumps([{"f": v, "at": [a, b], "says": [{"s": q}]} for v, a, b, q in MOMENTS]),
            "rows=says,video=f,query=s,windows=^at",
        ),
        (
            json_lines(
                {"video": "a", "s": [5, 30], "e": [20, 55], "q": [m[3] for m in MOMENTS[:2]]},
                {"video": "b", "s": [10], "e": [45], "q": [MOMENTS[2][3]]},
            ),
            "start=s,end=e,query=q",
        ),
    ],
    ids=["no_header", "indices", "rows", "from_around", "parallel_lists"],
)
def test_fields(write, content, fields):
    assert_holds(read(write("labels", content), fields=fields), MOMENTS)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        *(
            (writers.IN_ANY_UNIT["tvr"](in_unit(MOMENTS * 2, unit)), {}, f"do not look like seconds.*{likely}.* unit=")
            for unit, likely in {"ms": "in ms", "fraction": "in fraction", "frames:30000/1001": "in frames"}.items()
        ),
        (writers.IN_THEIR_OWN_UNIT["label_studio_frames"][0](MOMENTS), {}, "Label Studio.*frames.* unit='frames:RATE'"),
        (writers.table(["video", "start_frame", "end_frame", "query"], MOMENTS), {}, "start=start_frame.*`unit`"),
        (
            writers.table(["video", "a_frame", "b_frame", "query"], MOMENTS),
            {"fields": "start=a_frame,end=b_frame"},
            "frames:RATE",
        ),
        ("video,start,end,query\na,10%,20%,x", {}, "unit='percent'"),
        ("video,start,end,query\nz,10,20,x", {"unit": "percent"}, "no duration is known for z"),
        (
            json_lines({"video_id": "a", "clip_id": "a_3", "query": "x", "ts": [1, 2]}),
            {},
            "'video_id' and 'clip_id'.*video=clip_id",
        ),
        (UNKNOWN["only_the_times"], {"fields": "start=frist,end=last"}, "no row has start=frist.*first='5'"),
        (UNKNOWN["flat"], {"fields": "movie=film"}, "ROLE is one of rows, video"),
        (UNKNOWN["flat"], {"fields": "rows=[["}, "not a JSONPath"),
        (UNKNOWN["flat"], {"unit": "frames:0"}, "not a unit of time"),
        (
            "1\n00:00:01,000 --> 00:00:02,000\nx\n\n2\n00:00:03,000 --> soon\ny\n",
            {},
            "line 6: the times",
        ),
    ],
    ids=range(14),
)
def test_what_would_be_misread_is_refused(write, content, options, message):
    with pytest.raises(CaemError, match=message):
        read(write("labels", content), **options)


def test_percent_of_long_videos_is_doubted_until_the_unit_is_given(write):
    path = write(
        "a",
        writers.table(["video", "start", "end", "query", "duration"], [(n, n, 91 + n, "x", 200) for n in range(10)]),
    )
    assert "may be in percent" in read(path).notes[0] and not read(path, unit="seconds").notes
    assert read(path, unit="percent").queries[9].windows == ((18, 200),)


@pytest.mark.parametrize(
    ("duration", "note"), [(60, None), (60_000, "unit of the times"), (None, "length of each moment")]
)
def test_a_duration_may_be_in_seconds_in_the_unit_or_the_moments_own(write, duration, note):
    rows = [(v, a, b, q, duration or b - a) for v, a, b, q in in_unit(MOMENTS, "ms")]
    annotations = read(write("a", writers.table(["video", "start", "end", "query", "duration"], rows)), unit="ms")
    assert_holds(annotations, MOMENTS)
    assert note in annotations.notes[0] if note else not annotations.notes


def test_didemos_most_agreed_moment_comes_first(write):
    row = {"video": "a", "description": "x", "num_segments": 6, "times": [[0, 0], [2, 3], [2, 3]]}
    (query,) = read(write("a", json.dumps([row]))).queries
    assert (query.windows, query.duration) == (((10, 20), (0, 5)), 30)


def test_ego4ds_unlabelled_queries_do_not_take_their_clips_times(write):
    content = re.sub(r'"clip_start_sec": \d+, "clip_end_sec": \d+, "video_start_sec": \d+,', "", writers.ego4d(MOMENTS))
    assert [query.windows for query in read(write("a", content)).queries] == [()] * 3


def test_check_names_the_layouts_assumptions(caem, write, tmp_path):
    moments = [(video, 5, 20, "a door") for video in "abcde"]
    write("f/keep", "")
    for video in "abcde":
        np.save(
            tmp_path / "f" / f"{video}.npy",
            np.pad(np.random.default_rng(0).random((ord(video) - 90, 4)), ((0, 110 - ord(video)), (0, 0))),
        )
    paths = {
        "annotations": write("nlq.json", writers.ego4d(moments)),
        "features": tmp_path / "f",
        "word_vectors": write("v", "door 1 2\n"),
    }
    printed = caem(
        "check", "--config=custom:small", *(f"--config.data.{key}={path}" for key, path in paths.items())
    ).out
    assert "clip_uid is taken as the video" in printed and "5 videos are padded" in printed


def test_a_moment_without_a_query_is_dropped_and_named(write):
    annotations = read(write("a", writers.ego4d([("a", 1, 2, None), *MOMENTS])))
    assert_holds(annotations, MOMENTS)
    assert annotations.dropped[0].reason == "no words in the query"


def documented(heading):
    section = (ROOT / "docs" / "data.md").read_text().split(f"\n{heading}\n")[1].split("\n#")[0]
    rows = re.findall(r"(?m)^\| ([^|]+) \| `(.*?)` \|", section)
    return [pytest.param(name, example.replace("`<br>`", "\n").replace("⇥", "\t"), id=name) for name, example in rows]


@pytest.mark.parametrize(("name", "example"), documented("### Known layouts"))
def test_the_manuals_examples_of_annotations(write, name, example):
    (query,) = read_annotations(write("cam.txt", example), unit="frames:25" if "timeline" in name else "").queries
    assert (query.video.removesuffix(".mp4"), query.windows, query.sentence) == ("cam", ((5, 10),), "a door opens")


@pytest.mark.parametrize(("name", "example"), documented("## Predictions"))
def test_the_manuals_examples_of_predictions(write, name, example):
    truth = write("truth.csv", "qid,video,start,end,query\nq_0,cam,5,15,a door opens\n")
    assert score_report(truth, write("predicted", example))["mIoU"] == 50


@pytest.mark.parametrize("query", ["=sum(a)", "-5 degrees", "@home", "+1 person", "'=quoted'", "'tis a door"])
def test_a_cell_that_is_guarded_against_formulas_reads_back_as_it_was(write, query):
    path = write("a.csv", writers.table(["video", "start", "end", "query"], [("a", 1, 2, guarded(query))]))
    assert guarded(query)[0] == "'" and [read(path).queries[0].sentence] == read_queries(path) == [query]


def test_elans_lone_tier_holds_the_queries_and_one_of_several_must_be_named(write):
    header = ["Begin Time - ss.msec", "End Time - ss.msec", "Duration - ss.msec", "Gestures", "File"]
    rows = [(a, b, b - a, q, f"{v}.eaf") for v, a, b, q in MOMENTS]
    assert_holds(read(write("one", writers.table(header, rows, "\t"))), MOMENTS)
    path = write("two", writers.table([*header, "Speech"], [(*row, "hello") for row in rows], "\t"))
    with pytest.raises(CaemError, match=" fields="):
        read(path)
    assert_holds(read(path, fields="query=Gestures"), MOMENTS)
