import json
import subprocess
import sys

import layout_writers
import pytest
from helpers import json_lines

from caem_jax.evaluation.scoring import score_report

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
    def run(*files, truth=TRUTH, flags=(), status=0):
        paths = [f"--predictions={write(f'p{n}.jsonl', json_lines(*lines))}" for n, lines in enumerate(files)]
        output = caem(
            "score",
            f"--annotations={write('truth.jsonl', json_lines(*truth))}",
            *paths,
            *flags,
            "--json",
            status=status,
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


def test_a_blank_span_keeps_its_rank(score):
    lines = [right(n, "qid") for n in range(4)]
    for line in lines:
        line["pred_relevant_windows"] = [[None, None], *line["pred_relevant_windows"]]
    result = score(lines)
    assert (result["R@1,IoU=0.5"], result["R@5,IoU=0.5"]) == (0, 100)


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
        ([right(0, "qid") | {"vid": "b"}], "give --corpus"),
        ([right(0, "qid", "vid") | {"query": "lights go out"}], "another query"),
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


def answer(n, **values):
    return {"qid": 10 + n} | values


def test_map_needs_scores_and_ties_are_counted(score):
    result = score([answer(n, pred_relevant_windows=[[20 * n, 20 * n + (5, 7, 10, 1)[n], 1]]) for n in range(4)])
    assert result["ties"] == {"0.3": 0, "0.5": 1, "0.7": 1} and result["R@1,IoU=0.5"] == 50
    assert (result["mAP@0.5"], result["mAP@0.75"], result["mAP"]) == (75, 25, 40)  # (1 + 5 + 10) of 40
    assert list(result["by_length"]) == ["short"] and result["by_length"]["short"]["mAP"] == 40
    assert "mAP" not in score([answer(0, pred=[0, 5])])


def test_an_answer_without_a_span_is_a_counted_miss(score):
    result = score([answer(0, response="0:00 - 0:10"), answer(1, response="No idea."), answer(2, response=None)])
    assert (result["n"], result["mIoU"], result["missing"], result["unreadable"]) == (4, 25, 3, 1)
    assert "1 answers hold no span" in result["notes"][0] and "No idea." in result["notes"][0]


@pytest.mark.parametrize("blank", [None, [], [None, None], [[float("nan"), 3]], ""])
def test_a_blank_span_is_a_miss(score, blank):
    result = score([answer(0, prediction=blank), answer(1, prediction=[20, 25])])
    assert (result["mIoU"], result["missing"]) == (12.5, 3)


@pytest.mark.parametrize(
    ("extra", "choice"),
    [
        (lambda n: {"llava_from": 20 * n, "llava_until": 20 * n + 5}, "start=llava_from,end=llava_until"),
        (lambda n: {"ours": [20 * n, 20 * n + 5]}, "predicted=ours"),
        (lambda n: {"llava": f"It is {20 * n} to {20 * n + 5} s."}, "predicted=llava"),
    ],
)
def test_the_truth_is_never_scored_against_itself(score, extra, choice):
    lines = [answer(n, start=20 * n, end=20 * n + 10, **extra(n)) for n in range(4)]
    assert f"--prediction_fields={choice}." in score(lines, status=2)
    assert score(lines, flags=[f"--prediction_fields={choice}"])["mIoU"] == 50


def test_a_perfect_score_comes_with_a_warning(score):
    assert "does not hold the truth" in score([answer(n, ts=[20 * n, 20 * n + 10]) for n in range(4)])["notes"][0]


def test_rival_predictions_must_agree(score):
    assert "'pred_a' and 'pred_b'" in score([answer(0, pred_a=[0, 5], pred_b=[0, 6])], status=2)
    assert score([answer(0, pred_a=[50, 55], pred_all=[[50, 55], [0, 10]])])["R@5,IoU=0.5"] == 25


@pytest.mark.parametrize(("scale", "likely"), [(1000, "in ms"), (25, "in frames"), (0.01, "in fraction")])
def test_predictions_in_another_unit_are_doubted(score, scale, likely):
    lines = [answer(n, pred=[20 * n * scale, (20 * n + 5) * scale]) for n in range(4)]
    assert likely in score(lines)["notes"][0] and "--prediction_unit" in score(lines)["notes"][0]
    assert "may not be seconds" in score(lines, truth=[line | {"duration": None} for line in TRUTH])["notes"][1]


def test_a_table_ranks_by_score(caem, write):
    truth, table = write("t", json_lines(TRUTH[0])), write("p.csv", "qid,start,end,score\n10,50,60,0.1\n10,0,8,0.9\n")
    assert score_report(truth, table)["mIoU"] == 80


def test_a_key_with_the_truth_tells_repeated_sentences_apart(score):
    truth = [line | {"query": "same"} for line in (*WITHOUT_IDS[:2], WITHOUT_IDS[0])]
    assert score([{"a>>>same>>>[20, 30]": "20 to 25", "a>>>same>>>[0.0, 10.0]": "0 to 5"}], truth=truth)["mIoU"] == 50


def test_a_video_named_like_a_numbered_key(score):
    truth = [line | {"vid": "clip-0"} for line in WITHOUT_IDS[:2]]
    results = {"clip-0": [{"timestamp": [20 * n, 20 * n + 5], "score": 1} for n in range(2)]}
    assert score([{"results": results}], truth=truth)["mIoU"] == 50


def test_the_ego4d_challenges_layout(write):
    truth = write("nlq.json", layout_writers.ego4d([("c", 0, 10, "x"), ("c", 20, 30, "y")]))
    rows = [{"clip_uid": "c", "annotation_uid": "c", "query_idx": 1, "predicted_times": [[20, 25]]}]
    assert score_report(truth, write("p", json.dumps({"version": "1.0", "results": rows})))["mIoU"] == 25


def test_one_split_of_a_file(score):
    truth = [line | {"subset": name} for line, name in zip(TRUTH, ["training"] * 3 + ["validation"], strict=True)]
    assert "--split" in score([right(3, "qid")], truth=truth)["notes"][0]
    assert score([right(3, "qid")], truth=truth, flags=["--split=val"])["mIoU"] == 100
    assert "training, validation" in score([right(3, "qid")], truth=truth, flags=["--split=test"], status=2)


def test_seeds_of_two_systems(caem, write):
    seeds = [write(f"s{hits}", json_lines(*(right(n, "qid") for n in range(hits)))) for hits in (1, 2, 3, 4)]
    command = ["score", f"--annotations={write('t', json_lines(*TRUTH))}", f"--predictions={seeds[2]},{seeds[3]}"]
    result = json.loads(caem(*command, f"--against={seeds[0]},{seeds[1]}", "--json").out)
    assert (result["mIoU"], result["second"]["mIoU"], [s["mIoU"] for s in result["seeds"]]) == (87.5, 37.5, [75, 100])
    assert result["difference"]["p_value"]["mIoU"] == pytest.approx(0.106, abs=0.02)  # Welch's t = 2.83 on 2 degrees
    assert "videos and seeds" in caem(*command, f"--against={seeds[0]}").out


def test_the_audit_exposes_a_model_that_repeats_the_prior(caem, write):
    def table(name, windows):
        rows = [(f"{name[0]}{n}", *window, "x", 100) for n, window in enumerate(windows)]
        return write(name, layout_writers.table(["video", "start", "end", "query", "duration"], rows))

    train, test = table("prior", [(0, 20)] * 9), table("test", [(0, 20), (0, 20), (80, 100)])
    command = ["score", f"--annotations={test}", f"--predictions={table('theirs', [(0, 20)] * 3)}", f"--train={train}"]
    audit = json.loads(caem(*command, "--json").out)["audit"]
    assert [audit[key] for key in ("common", "rare", "prior_overlap", "on_fixed_window")] == pytest.approx(
        [100, 0, 100, 100]
    )
    assert list(audit["truth"].values()) == pytest.approx([200 / 3] * 2, abs=1)
    assert [blind["R@1,IoU=0.5"] for blind in audit["baselines"].values()] == pytest.approx([0, 200 / 3, 200 / 3])
    assert "blind: a random training moment" in caem(*command).out


def test_hundreds_of_other_sentences_are_unused_and_respelt_ones_are_found(score):
    truth = [WITHOUT_IDS[0] | {"query": f"a man sits {n}"} for n in range(300)]
    others = [right(0, "vid") | {"query": truth[0]["query"] if n == 0 else "x" * n} for n in range(300)]
    result = score(others, truth=truth)
    assert (result["matched_by"], result["missing"], result["unused"]) == ("video and sentence", 299, 299)
    result = score([right(0, "vid") | {"query": f"a man sat {n}"} for n in range(300)], truth=truth)
    assert (result["matched_by"], result["missing"], result["R@1,IoU=0.5"]) == ("video and order", 0, 100)


def test_only_a_hundred_pairs_of_a_videos_sentences_are_searched_for_a_respelling(score):
    """Else the work would grow with their square. Once a respelling is seen, order decides, and here it cannot."""
    truth = [WITHOUT_IDS[0] | {"query": f"a man sits {n}"} for n in range(102)]

    def lines(respelt):
        sentences = {0: "a man sits 0", respelt: f"a man sat {respelt}"}
        return [right(0, "vid") | {"query": sentences.get(n, "x" * n)} for n in range(102)]

    assert "stands where" in score(lines(100), truth=truth, status=2)
    result = score(lines(101), truth=truth)
    assert (result["matched_by"], result["missing"], result["unused"]) == ("video and sentence", 101, 101)
