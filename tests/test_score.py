import json
import subprocess
import sys

import pytest
from helpers import json_lines

SENTENCES = ["a man sits", "the dog runs away", "someone opens a door", "lights go out"]
TRUTH = [
    {"qid": 10 + n, "vid": "v_a", "query": s, "duration": 100, "relevant_windows": [[20 * n, 20 * n + 10]]}
    for n, s in enumerate(SENTENCES)
]
WITHOUT_IDS = [{key: value for key, value in line.items() if key != "qid"} for line in TRUTH]


def right(n, *keys):
    return {key: TRUTH[n][key] for key in keys} | {"pred_relevant_windows": [[20 * n, 20 * n + 10, 1]]}


@pytest.fixture
def score(caem, write):
    def run(*files, truth=TRUTH, status=0):
        paths = [f"--predictions={write(f'p{n}.jsonl', json_lines(*lines))}" for n, lines in enumerate(files)]
        output = caem(
            "score", f"--annotations={write('truth.jsonl', json_lines(*truth))}", *paths, "--json", status=status
        )
        return output.err if status else json.loads(output.out)

    return run


def test_a_query_without_a_prediction_is_a_miss_and_is_reported(score):
    result = score([right(0, "qid"), right(1, "qid"), right(0) | {"qid": 12}])
    assert (result["n"], result["R@1,IoU=0.5"], result["missing"]) == (4, 50, 1)


@pytest.mark.parametrize(
    ("lines", "method"),
    [
        ([right(n) | {"qid": str(10 + n)} for n in (3, 1, 2, 0)], "id"),
        (
            [right(n) | {"vid": "a.mp4", "query": SENTENCES[n].upper() + "."} for n in (3, 1, 2, 0)],
            "video and sentence",
        ),
        ([right(n, "vid") | {"query": SENTENCES[n] + "s"} for n in range(4)], "video and order"),
        ([right(n) for n in range(4)], "order"),
    ],
)
def test_ways_to_match(score, lines, method):
    result = score(lines)
    assert (result["mIoU"], result["matched_by"]) == (100, method)


def test_foreign_ids_are_not_taken_for_row_numbers(score):
    result = score([right(n, "vid", "query") | {"qid": 3 - n} for n in range(4)], truth=WITHOUT_IDS)
    assert (result["mIoU"], result["matched_by"]) == (100, "video and sentence")


def test_a_repeated_sentence_is_matched_in_order_or_refused(score):
    truth, lines = (
        [line | {"query": "same"} for line in group] for group in (WITHOUT_IDS, [right(n, "vid") for n in range(4)])
    )
    assert score(lines, truth=truth)["mIoU"] == 100
    assert "cannot be told apart" in score(lines[:3], truth=truth, status=2)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([right(0, "qid"), right(1) | {"qid": 10}], "line 2: the id 10 was predicted before"),
        ([right(0, "qid") | {"vid": "b"}], "another query"),
        ([right(n) for n in range(3)], "3 predictions cannot be told apart among 4"),
        ([right(n, "vid") | {"query": SENTENCES[n] + "s"} for n in (1, 0, 2, 3)], "stands where"),
        ([right(0, "query") | {"vid": "b"}], "No prediction"),
        ([right(n) | {"qid": n} for n in range(4)], "not the annotations'"),
        (TRUTH, "not annotations"),
    ],
)
def test_what_is_ambiguous_is_refused(score, lines, message):
    assert message in score(lines, status=2)


def test_two_files_give_a_paired_difference(score):
    result = score([right(n, "qid") for n in range(4)], [right(0, "qid")])
    assert result["second"]["mIoU"] == 25 and result["difference"]["mIoU"] == 75
    assert result["difference"]["interval"]["mIoU"] == [75, 75]  # one video, so every resample is the same


def test_without_durations_it_says_what_is_left_out(score):
    result = score([right(0, "qid")], truth=[TRUTH[0] | {"duration": None}])
    assert result["mIoU"] == 100 and "dR@1,IoU=0.5" not in result and "--durations" in result["notes"][0]


def test_score_prints_its_conventions_and_loads_no_heavy_library(write):
    argv = [
        "score",
        f"--annotations={write('t', json_lines(*TRUTH))}",
        f"--predictions={write('p', json_lines(right(0, 'qid')))}",
    ]
    program = (
        f"import sys; from caem_jax.main import main; main({argv}); "
        f"assert not {{'jax', 'h5py', 'scipy', 'matplotlib'}} & set(sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    assert "n = 4" in printed and "95% interval" in printed and "IoU above the threshold" in printed
