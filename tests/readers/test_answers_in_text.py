import pytest
from hypothesis import given
from hypothesis import strategies as st

from caem_jax.readers.answers import spans_in_text
from caem_jax.readers.units import Unit


@pytest.mark.parametrize(
    ("answer", "span"),
    [
        ("from 3.2 to 10 seconds", (3.2, 10)),
        ("00:03 - 00:10", (3, 10)),
        ("The event happens in 24.3 - 30.4 seconds.", (24.3, 30.4)),
        ("3.2s–10s", (3.2, 10)),
        ("Between 0:01:05.5 and 0:01:10.", (65.5, 70)),
        ("between about 4 and 9 seconds", (4, 9)),
        ("It starts at 5 seconds, when 2 men come in, and is over soon.", None),
        ("The start time is 00:00:02 and the end time is 00:00:04.", (2, 4)),
        ("The start time is about 0:01 - 0:03 and the end time is about 0:06.", (1, 6)),
        ('```json\n{"start_time":3, "end_time": "0:07"}\n```', (3, 7)),
        ("[3, 7]", (3, 7)),
        ("<3.5> <7.0>", (3.5, 7)),
        ("3, 7", (3, 7)),
        ("from 1 to 2 minutes", (60, 120)),
        ("from 1 minute 5 seconds until 1m10s", (65, 70)),
        ("500 ms to 1500 ms", (0.5, 1.5)),
        ("from the 3rd second to the 10th second", (3, 10)),
        ("<think>Perhaps 0 to 5 s.</think><answer>6 to 8</answer>", (6, 8)),
        ("I see 2 to 3 people from 4 to 9 seconds.", (4, 9)),
        ("从3秒到10秒", (3, 10)),
        ("There are 2 to 3 people.", None),
        ("At 5 seconds.", None),
        ("I cannot see the video.", None),
        ("from frame 10 to frame 50", None),
        ("10% to 30%", None),
    ],
)
def test_spans_in_seconds(answer, span):
    assert spans_in_text(answer, Unit("")) == ([span] if span else [])


@pytest.mark.parametrize(
    ("answer", "unit", "spans"),
    [
        ("from frame 10 to frame 50", "frames:5", [(2, 10)]),
        ("From 17 to 34.", "percent", [(0.17, 0.34)]),
        ("10% to 30%", "percent", [(0.1, 0.3)]),
        ("10 to 30 seconds", "percent", []),
        ("10 to 30 seconds", "ms", [(10, 30)]),
        ("1-2 s, and again 5-6 s", "", [(1, 2), (5, 6)]),
    ],
)
def test_units_and_several_spans(answer, unit, spans):
    assert spans_in_text(answer, Unit.parse(unit)) == spans


@given(st.lists(st.sampled_from(["1", "05", ":", ".", ",", " ", "-", "to", "s", "min", "%", "start", "end", "[", "٣"])))
def test_any_text_gives_spans_or_none(words):
    assert all(start >= 0 and end >= 0 for start, end in spans_in_text("".join(words), Unit("")))
