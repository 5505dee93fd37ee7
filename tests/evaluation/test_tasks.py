"""Other IoUs and ranks, highlights, absent queries and corpora, in files of predictions."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import json_lines

import caem_jax
from caem_jax import CaemError, metrics
from caem_jax.evaluation.answers import Answers
from caem_jax.evaluation.shifts import across_videos
from caem_jax.metrics import saliency_from_spans
from caem_jax.readers.annotations import Query, read_annotations
from caem_jax.search.results import as_csv

SENTENCES = ["a man opens the door", "a man opens a drawer", "a man opens the box", "a man opens a jar"]
TRUTH = [
    {"qid": n, "vid": f"v{n}", "query": sentence, "duration": 100, "relevant_windows": [[10, 20]]}
    for n, sentence in enumerate(SENTENCES)
]
# As published: each has a true query's id and sentence, another video, and the window [0, 0].
ABSENT = [line | {"vid": f"v{(n + 1) % 4}", "relevant_windows": [[0, 0]]} for n, line in enumerate(TRUTH)]
HIT = [10, 19, 0.9]


def answer(line, *spans, **more):
    return {key: line[key] for key in ("qid", "vid", "query")} | {"pred_relevant_windows": list(spans)} | more


@pytest.fixture
def score(write):
    def run(predictions, truth=TRUTH, absent=(), **options):
        content = predictions if isinstance(predictions, str) else json_lines(*predictions)
        truth = truth if isinstance(truth, str) else json_lines(*truth)
        apart = [write(f"set{n}.jsonl", json_lines(*lines)) for n, lines in enumerate(absent)]
        return caem_jax.score(write("truth", truth), write("mine", content), absent=apart, **options)

    return run


def test_any_ious_and_ranks(score):
    lines = [answer(line, *[[50, 60, 1]] * (4 * n), [10, 12, 0.5]) for n, line in enumerate(TRUTH)]  # IoU 0.2
    result = score(lines, ious="0.1, 0.2", ranks=[20, 1, 10])
    assert [result[f"R@{k},IoU=0.1"] for k in (1, 10, 20)] == [25, 75, 100] and result["R@20,IoU=0.2"] == 0
    assert result["ties"] == {"0.1": 0, "0.2": 1} and "more than 13 spans" in result["notes"][-1]
    assert "R@5,IoU=0.1" not in result and result["interval"]["R@20,IoU=0.1"] == [100, 100]


@pytest.mark.parametrize("rule", [{"ious": "50"}, {"ious": "0"}, {"ious": "0.3;0.5"}, {"ranks": "1.5"}, {"ranks": ""}])
def test_a_rule_out_of_range_is_refused(score, rule):
    with pytest.raises(CaemError, match=f"`{next(iter(rule))}` "):
        score([], **rule)
    with pytest.raises(CaemError, match="takes"):
        caem_jax.load_config("demo", {f"eval.{name}": value for name, value in rule.items()})


def test_highlights_by_hand():
    ratings = np.array([[0, 0], [4, 2], [2, 0], [0, 0], [3, 0]], float)
    found = metrics.highlights(np.array([0.9, 0.8, 0.1, 0.1]), ratings)  # The last clip has no score, and so 0.
    # The first rater's fair clips come at precisions 1/2, 2/4 and 3/5, which all rise to 3/5. The second's is at 1/2.
    assert found["highlight mAP,fair"] == pytest.approx((60 + 50) / 2)
    assert found["highlight mAP,very good"] == pytest.approx((50 + 0) / 2) and found["highlight HIT@1,fair"] == 0
    assert metrics.highlights(np.array([0.0, 1]), ratings)["highlight HIT@1,very good"] == 100
    assert set(metrics.highlights(np.array([]), ratings).values()) == {0}


@pytest.mark.parametrize(
    ("name", "official"),
    [
        ("qvhighlights/sample_val_preds.jsonl", [67.77, 66.45, 58.09, 64.45, 35.65, 55.55]),
        ("predictions/vtg_gpt_qvhighlights_val.jsonl", [66.90, 77.03, 57.43, 74.06, 34.99, 61.10]),
    ],
)
def test_highlights_equal_the_official_figures(real_data, name, official):
    result = caem_jax.score(real_data / "qvhighlights/highlight_val_release.jsonl", real_data / name)
    assert [round(result[key], 2) for key in result["interval"] if key.startswith("highlight")] == official


def test_saliency_alone_is_scored_and_bad_saliency_is_named(score):
    truth = [
        TRUTH[0] | {"duration": 6, "relevant_windows": [[2, 4]], "relevant_clip_ids": [1], "saliency_scores": [[3]]}
    ]
    result = score([{"qid": 0, "pred_saliency_scores": [0, 1, 0]}], truth)
    assert (result["highlight mAP,good"], result["highlight mAP,very good"]) == (100, 0)
    assert "for each 2 s clip" in " ".join(score([{"qid": 0, "pred_saliency_scores": [0] * 6}], truth)["notes"])
    with pytest.raises(CaemError, match="line 1: the saliency is"):
        score([{"qid": 0, "pred_saliency_scores": [0, None]}], truth)
    assert "is left out" in score([answer(truth[0], HIT)], [truth[0] | {"relevant_clip_ids": [1, 2]}])["notes"][0]


def test_spans_give_a_saliency_that_peaks_in_their_middle():
    top = np.array([[2, 8, 0.6], [9, 10, 0.4], [np.nan] * 3])
    assert saliency_from_spans(top, 6) == pytest.approx([0, 0.4, 0.6, 0.4, 0.1, 0])


@pytest.mark.parametrize("together", [False, True])
def test_abstaining_rightly_scores_above_always_answering(score, together):
    data = {"truth": TRUTH + ABSENT} if together else {"absent": [ABSENT]}
    present = [answer(line, HIT) for line in TRUTH]
    always = score([answer(line, HIT) for line in ABSENT] + present, **data)
    wise = score(present + [answer(line) for line in ABSENT], **data)
    keys = ("n", "absent", "R@1,IoU=0.5", "rejection", "false_rejection", "presence AUROC")
    assert [always[key] for key in keys] == [4, 4, 100, 0, 0, 50]
    assert [wise[key] for key in keys] == [4, 4, 100, 100, 0, 100] and not wise["unused"]


def test_presence_rejects_and_each_set_has_its_own_scores(score):
    others = [line | {"qid": 9, "query": "an eagle dives"} for line in ABSENT[:1]] * 2  # Published rows repeat.
    chances = [0.9, 0.8, 0.7, 0.3, 0.6, 0.4, 0.3, 0.2, 0.1]
    lines = [answer(line, HIT, presence=p) for line, p in zip(TRUTH + ABSENT + others, chances, strict=False)]
    result = score(lines, absent=[ABSENT, others])
    assert [result[key] for key in ("rejection,set0", "rejection,set1", "false_rejection")] == [75, 100, 25]
    assert result["rejection"] == pytest.approx(500 / 6) and result["presence AUROC,set0"] == pytest.approx(1350 / 16)
    assert (result["R@1,IoU=0.5"], result["R@1,IoU=0.5 after rejection"]) == (100, 75)
    assert score(lines, absent=[ABSENT], reject_below=0.25)["rejection"] == 25


def test_a_system_that_was_never_asked_does_not_pass_for_one_that_rejects(score):
    lines = [answer(line, HIT) for line in TRUTH]
    with pytest.raises(CaemError, match="no line for any of the absent queries of set0"):
        score(lines, absent=[ABSENT])
    assert "rejection" not in score(lines, TRUTH + ABSENT)
    result = score([*lines, answer(ABSENT[0], HIT)], absent=[[*ABSENT, ABSENT[0] | {"vid": "other"}]])
    assert (result["absent"], result["rejection"]) == (4, 75) and len(result["notes"]) == 2


def test_a_blank_row_of_a_table_is_absent_and_is_matched_by_order(score, write):
    table = "video,start,end,query,duration\na,,,x,50\na,0,10,y,50\na,3,,z,50\n"
    assert [len(getattr(read_annotations(write("t", table)), part)) for part in ("absent", "dropped")] == [1, 1]
    result = score([{"pred": []}, {"pred": [0, 8]}, {"pred": [0, 1]}], table)
    assert (result["n"], result["mIoU"], result["rejection"]) == (1, 80, 100)


def test_the_interval_of_an_auroc_is_that_of_resampling_both_sides():
    random = np.random.default_rng(0)
    is_there = np.arange(400) < 340
    presence = random.normal(size=400) + is_there
    draws = (random.integers(400, size=400) for _ in range(400))
    direct = np.percentile([metrics.auroc(presence[rows], is_there[rows]).mean() for rows in draws], [2.5, 97.5])
    ours = metrics.bootstrap([{"a": metrics.auroc(presence, is_there)}], list(map(str, range(400)))).intervals["a"]
    assert ours == pytest.approx(direct, abs=1.2) and ours[1] - ours[0] > 10


# Each query's videos, best first, all with the right times. The right video comes first, second, second and never.
RANKINGS = [[0, 1], [0, 1], [3, 2], [0, 1]]
FOUND = [
    [SimpleNamespace(video=f"v{v}.mp4", start=10, end=19, score=0.9 - rank / 10) for rank, v in enumerate(videos)]
    for videos in RANKINGS
]


def tvr(**tasks):
    def rows(rankings):
        return [{"desc_id": n, "predictions": [[70 + v, 10, 19, 1] for v in own]} for n, own in enumerate(rankings)]

    return json.dumps({"video2idx": {f"v{n}": 70 + n for n in range(4)}} | {k: rows(v) for k, v in tasks.items()})


CORPUS_FILES = {
    "tvr": tvr(VCMR=RANKINGS),
    "search's table": as_csv({query: found[::-1] for query, found in zip(SENTENCES, FOUND, strict=True)}),
    "search's table, from a spreadsheet": as_csv(dict(zip(SENTENCES, FOUND, strict=True))) + "Total,80,152,,6.8,\r\n",
    "search's JSON": json.dumps(
        [{"query": query, "moments": list(map(vars, found))} for query, found in zip(SENTENCES, FOUND, strict=True)]
    ),
    "a line for each video": json_lines(
        *(
            answer(line | {"vid": each.video}, [10, 19, each.score])
            for line, found in zip(TRUTH, FOUND, strict=True)
            for each in found
        )
    ),
}


@pytest.mark.parametrize("layout", CORPUS_FILES)
def test_a_span_in_another_video_is_never_a_hit(score, layout):
    result = score(CORPUS_FILES[layout], corpus=True, ranks="1,2")
    assert [result[key] for key in ("R@1,IoU=0.5", "R@2,IoU=0.5", "video R@1", "video R@2")] == [25, 75, 25, 75]
    assert result["mAP@0.5"] == 50 and "video R@2" in result["interval"]
    assert score(CORPUS_FILES[layout])["R@1,IoU=0.5"] == 75  # within each query's own video


def test_tvrs_three_tasks_each_have_their_list(score):
    file = tvr(VCMR=RANKINGS, SVMR=[[n] for n in range(4)], VR=[[3, 0]] * 4)
    result = score(file, corpus=True)
    assert (result["R@5,IoU=0.5"], result["video R@5"], score(file)["R@1,IoU=0.5"]) == (75, 50, 100)


@pytest.mark.parametrize("fields", ["", "qid="])
def test_answers_that_are_all_in_the_wrong_video_score_nothing(score, fields):
    lines = [answer(line, HIT) for line in ABSENT]
    with pytest.raises(CaemError, match="corpus=True"):
        score(lines, prediction_fields=fields)
    assert score(lines, prediction_fields=fields, corpus=True)["R@5,IoU=0.3"] == 0


def test_a_table_without_ids_is_ranked_by_its_score(score):
    rows = "".join(f"v0,{start},{start + 9},{SENTENCES[0]},{chance}\n" for start, chance in ((50, 0.1), (10, 0.9)))
    assert score("video,start,end,query,score\n" + rows)["R@1,IoU=0.5"] == 25


def test_a_model_is_put_to_every_video_and_weighed_by_presence():
    def found(queries):
        is_own = np.array([query.sentence == query.video for query in queries])
        return Answers(np.array([[[0, 1, 0.9 - 0.5 * own], [2, 3, 0.1]] for own in is_own]), 0.1 + 0.9 * is_own)

    queries = [Query(n, name, name, 10, ((0, 1),)) for n, name in enumerate("abca")]
    assert across_videos(found, queries).videos == [["b", "c"], ["a", "c"], ["a", "b"], ["b", "c"]]
    assert [own[0] for own in across_videos(found, queries, lambda presence: presence).ranked_videos] == list("abca")


def test_annotations_in_milliseconds_do_not_put_the_blame_on_the_predictions(score):
    truth = [line | {"duration": None, "relevant_windows": [[10_000, 20_000]]} for line in TRUTH]
    note = score([answer(line, HIT) for line in TRUTH], truth, prediction_unit="seconds")["notes"][-1]
    assert all(part in note for part in ("/mine", "/truth", " unit=", "prediction_unit="))


RATED = [line | {"relevant_clip_ids": [5], "saliency_scores": [[4]]} for line in TRUTH]
TIED = [answer(line, [10, 15, 1]) for line in TRUTH]  # IoU 0.5


@pytest.mark.usefixtures("blank_figures")
@pytest.mark.parametrize(
    ("folder", "inclusive", "recall"), [("qvhighlights", None, 100), ("qvhighlights", False, 0), ("mine", None, 0)]
)
def test_a_report_takes_the_rules_of_the_benchmark_that_it_names(write, tmp_path, folder, inclusive, recall):
    truth, mine = write(f"{folder}/val.jsonl", json_lines(*TRUTH)), write("mine.jsonl", json_lines(*TIED))
    (table, *_), _ = caem_jax.write_report(mine, tmp_path / "out", annotations=truth, inclusive=inclusive)
    assert table.rows[0][table.header.index("R@1,IoU=0.5")].value == recall
    assert any(f"threshold is a {'hit' if recall else 'miss'}" in note for note in table.notes)


def test_score_suggests_inclusive_for_ties_on_rated_labels(score):
    results = (score(TIED, RATED), score(TIED, RATED, inclusive=True), score(TIED, TRUTH))
    assert ["inclusive=True" in " ".join(result["notes"]) for result in results] == [True, False, False]
    assert results[0]["R@1,IoU=0.5"] == 0


def test_lines_without_saliency_are_counted(score):
    result = score([TIED[0] | {"pred_saliency_scores": [float(n == 5) for n in range(50)]}, *TIED[1:]], RATED)
    assert result["highlight mAP,good"] == 25 and "3 of 4 predictions have no saliency" in " ".join(result["notes"])


def test_rules_and_paths_from_python_are_checked(score):
    assert metrics.USUAL.changed(ious=np.arange(0.5, 0.7, 0.05)).ious == (0.5, 0.55, 0.6, 0.65)
    with pytest.raises(CaemError, match="from 0 to 1"):
        score(TIED, reject_below=50)
    with pytest.raises(CaemError, match="is not a path"):
        caem_jax.score("truth.jsonl", TIED)


def test_a_report_of_files_is_ready_for_a_paper(caem, write, tmp_path):
    truth = [TRUTH[0] | {"qid": n, "vid": f"v{n}", "duration": None} for n in range(30)]
    absent = [line | {"query": "an eagle dives", "relevant_windows": []} for line in truth]
    wise = [answer(line, HIT) for line in truth] + [answer(line) for line in absent]
    poor = [answer(line, *[[10, 12, 1]] * (line["qid"] % 2)) for line in truth + absent]
    caem(
        "report",
        write("good_run.jsonl", json_lines(*wise)),
        write("poor_run.jsonl", json_lines(*poor)),
        f"--annotations={write('tacos/test.jsonl', json_lines(*truth))}",
        f"--absent={write('absent.jsonl', json_lines(*absent))}",
        *("--ious=0.1", "--ranks=1", f"--output={tmp_path / 'out'}"),
    )
    tables = {path.stem: path.read_text() for path in tmp_path.glob("out/tables/*.tex")}
    assert r"good\_run (reference) & \textbf{100.0} & \textbf{90.0}" in tables["tacos_compact"]
    assert r"poor\_run & 50.0\rlap{$^\ddagger$}" in tables["tacos_compact"] and "R1@0.1" in tables["tacos_compact"]
    assert r"(reference) & \textbf{0.0} & \textbf{100.0}" in tables["tacos_rejection"]  # Less is better in the first.
    assert "100.0 {[}100.0, 100.0{]}" in tables["tacos_rejection_intervals"]
    captions = [line for table in tables.values() for line in table.splitlines() if line.startswith(r"\caption")]
    assert all("TACoS" in line and "run" not in line and "known" not in line for line in captions)
    assert "are not known" in (tmp_path / "out/tables/tacos_compact.md").read_text()


@pytest.mark.parametrize("presence", [90, -0.5, float("nan"), float("inf"), None])
def test_a_presence_that_is_no_probability_is_refused_or_left_unread(score, presence):
    lines = [answer(line, HIT, presence=0.9) for line in TRUTH] + [answer(ABSENT[0], HIT, presence=presence)]
    with pytest.raises(CaemError, match=r"line 5: the presence is .* from 0 to 1.*presence="):
        score(lines, absent=[ABSENT[:1]])
    assert score(lines, absent=[ABSENT[:1]], prediction_fields="presence=")["rejection"] == 0


def test_a_query_without_a_span_needs_no_presence(score):
    lines = [answer(line, HIT, presence=0.9) for line in TRUTH] + [answer(ABSENT[0], presence=float("nan"))]
    assert score(lines, absent=[ABSENT[:1]])["rejection"] == 100


def test_map_never_vanishes_in_silence(score):
    lines = [answer(line, HIT) for line in TRUTH[1:]]
    with pytest.raises(CaemError, match="line 1: a span's score is NaN"):
        score([answer(TRUTH[0], [10, 19, float("nan")]), *lines])
    result = score([answer(TRUTH[0], [10, 19]), *lines])
    assert "mAP" not in result and "1 of 4 spans have no score, and mAP needs one for each." in result["notes"]
    assert "mAP" in score([answer(TRUTH[0], HIT, [float("nan")] * 3), *lines])  # Padding is no span.


def test_a_row_without_a_score_ranks_last_and_leaves_the_others_in_order(score):
    table = "qid,start,end,score\n0,50,60,0.1\n0,70,80,\n0,10,20,0.9\n"
    assert score(table)["R@1,IoU=0.5"] == 25


@pytest.mark.parametrize(("column", "best", "second"), [("score", 0.9, 0.2), ("rank", 1, 2)])
def test_a_blank_row_keeps_its_rank_as_a_miss(score, column, best, second):
    result = score(f"qid,start,end,{column}\n0,,,{best}\n0,10,20,{second}\n1,,,{best}\n")
    assert (result["R@1,IoU=0.5"], result["R@5,IoU=0.5"], result["missing"]) == (0, 25, 3)
