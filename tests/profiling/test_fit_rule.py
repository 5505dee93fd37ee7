"""The fitter of the zero-shot rule."""

import dataclasses

import numpy as np
import pytest

from caem_jax import EncodedSentences, SentenceEncoder
from caem_jax.inference.rule import RULE
from caem_jax.profiling import fit_rule, inputs
from caem_jax.readers.annotations import Query


class FirstAxis(SentenceEncoder):
    def encode(self, sentences):
        vectors = np.eye(8, dtype=np.float32)[[0 if text == "event" else 7 for text in sentences]]
        return EncodedSentences(vectors[:, None], np.ones((len(vectors), 1), bool), vectors)


def test_a_value_is_chosen_on_the_other_folds():
    scores = np.array([[1.0, 1, 1, 1], [9, 0, 0, 0]])  # The second value wins only through the first fold.
    assert fit_rule.held_out(scores, np.arange(4)).tolist() == [1, 0, 0, 0]
    assert fit_rule.total(np.array([1.0, 3, 1, 3])) == pytest.approx((8, 2))


def test_a_harmful_term_is_dropped_and_an_idle_one_stays(capsys):
    """The moments are not where the made-up videos cut."""
    rows = np.random.default_rng(0).normal(0, 0.002, (12, 40, 8)).astype(np.float32)
    rows[:, :, 1] += 1
    rows[:, 16:24, 0] += 0.05
    rows[:, 6:34, 2] += 0.5
    queries = [Query(n, str(n), "event", 40.0, ((16.0, 24.0),)) for n in range(12)]
    labelled = fit_rule.LabelledSet({str(n): own for n, own in enumerate(rows)}, FirstAxis(), queries)
    given = dataclasses.replace(RULE, cut=50.0)
    assert fit_rule.fit([labelled], given, ["cut", "change"]) == dataclasses.replace(RULE, cut=0.0)
    assert labelled.scores(given).sum() < 80 and labelled.scores(dataclasses.replace(RULE, cut=0.0)).sum() > 95
    assert labelled.spliced()._queries[0] == Query(0, "0", "event", 120.0, ((56.0, 64.0),))
    assert "change: 0.4 stays, and the term earns +0.00" in capsys.readouterr().out


def test_labels_find_their_videos_by_file_name_and_the_others_are_counted(tmp_path, caplog):
    table = tmp_path / "moments.csv"
    table.write_text("video,query,start,end\na.mp4,event,1,3\nb,event,2,4\nmistyped.mp4,event,0,1\n")
    queries = inputs.queries_on(["a", "b"], str(table), "", lambda: {"a": 10.0, "b": 20.0})
    assert [(query.video, query.duration) for query in queries] == [("a", 10), ("b", 20)]
    assert "moments.csv: left out 1 " in caplog.text


def test_a_label_never_takes_the_video_of_another_folder(tmp_path):
    table = tmp_path / "moments.csv"
    table.write_text("video,query,start,end\nday1/cam.mp4,first,1,3\nday2/cam.mp4,second,2,4\n")
    assert [query.sentence for query in inputs.queries_on(["day2/cam"], str(table), "")] == ["second"]


def test_a_mistake_ends_with_one_message(tmp_path, monkeypatch, caplog):
    np.save(tmp_path / "a.npy", np.ones((10, 8), np.float32))
    (tmp_path / "moments.csv").write_text("video,query,start,end,duration\na,event,1,3,10\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["fit_rule", "--set", "a.npy", "unread", "moments.csv"])
    with pytest.raises(SystemExit, match="2"):
        inputs.run(fit_rule.main)
    assert "Cross-validation needs at least 20" in caplog.text
