import codecs
import concurrent.futures
import csv
import errno
import os

import hypothesis
import pytest
from hypothesis import strategies

from caem_jax import CaemError
from caem_jax.readers.annotations import read_annotations
from caem_jax.web.labels import LabelFile
from caem_jax.web.sheet import Label

CAR = Label("day1/cam.mp4", 2.5, 9.0, "a car turns")


def labels_in(file):
    return [row.label for row in file.read().rows.values()]


def as_trained(path):
    return [(query.video, *query.windows[0], query.sentence) for query in read_annotations(path).queries]


def test_a_new_file_is_a_plain_table_that_training_reads(tmp_path):
    file = LabelFile(path := tmp_path / "new" / "moments.csv")
    assert labels_in(file) == [] and not path.parent.exists()
    assert file.add(CAR) == file.add(CAR)
    assert path.read_bytes() == b"video,start,end,query\nday1/cam.mp4,2.5,9,a car turns\n"
    assert as_trained(path) == [("day1/cam.mp4", 2.5, 9.0, "a car turns")]


@pytest.mark.parametrize(
    "encoding, mark", [("utf-8", b""), ("utf-8", codecs.BOM_UTF8), ("cp1252", b""), ("utf-16-be", codecs.BOM_UTF16_BE)]
)
def test_other_lines_keep_their_bytes(write, encoding, mark):
    head = "My notes\r\nCaption;Who;File;From;To\r\n"
    rest = '# a comment\r\n"un café";"two\r\nlines" ; b.mp4 ;0:01,5;3,25\r\nto do;me;c.mp4;;\r\n'
    path = write("l.csv", mark + (head + "first;=A1;a.mp4;1,5;0:04\r\n" + rest).encode(encoding))
    file = LabelFile(path)
    assert labels_in(file) == [Label("a.mp4", 1.5, 4, "first"), Label("b.mp4", 1.5, 3.25, "un café")]
    assert file.read().unread == [7]
    file.change(next(iter(file.read().rows)), Label("a.mp4", 1.75, 4, "first"))
    file.add(CAR)
    expected = head + 'first;=A1;a.mp4;"1,75";0:04\r\n' + rest + 'a car turns;;day1/cam.mp4;"2,5";9\r\n'
    assert path.read_bytes() == mark + expected.encode(encoding)
    assert as_trained(path)[-1] == ("day1/cam.mp4", 2.5, 9.0, "a car turns")


def test_a_script_that_the_encoding_lacks_turns_the_file_into_utf8(write):
    path = write("l.csv", "video,start_ms,end_ms,query\na.mp4,1000,2000,un café naïve", "cp1252")
    LabelFile(path).add(Label("b.mp4", 0.25, 1.5, "猫が跳ぶ"))
    assert path.read_text("utf-8-sig").splitlines()[1:] == ["a.mp4,1000,2000,un café naïve", "b.mp4,250,1500,猫が跳ぶ"]


def test_new_rows_get_the_split_and_the_id_that_training_needs(write):
    path = write("l.csv", "qid,video,start,end,query,split\n7,a.mp4,1,2,x,test\n7,a.mp4,4,5,x,test\n")
    file = LabelFile(path)
    file.add(Label("a.mp4", 6, 7, "y"))
    file.add(Label("b.mp4", 6, 7, "y"))
    file.change(Label("a.mp4", 4, 5, "x").id, Label("a.mp4", 4, 5, "z"))
    read = [(query.qid, query.sentence, query.split) for query in read_annotations(path).queries]
    assert read == [("7", "x", "test"), ("10", "z", "test"), ("8", "y", "test"), ("9", "y", "train")]


@pytest.mark.parametrize("query", ['=HYPERLINK("x")', "+1 goal", "-5 degrees", "@home", "'=quoted", "a;=1+1", "'tis"])
def test_a_formula_stays_text_and_training_reads_it_unchanged(tmp_path, query):
    file = LabelFile(path := tmp_path / "l.csv")
    file.add(label := Label("=cmd.mp4", 1, 2, query))
    assert not any(cell.startswith(tuple("=+-@")) for row in csv.reader(path.read_text().splitlines()) for cell in row)
    assert labels_in(LabelFile(path)) == [label]
    assert as_trained(path) == [("./=cmd.mp4", 1, 2, query)]


@hypothesis.settings(max_examples=60)
@hypothesis.given(strategies.text("ab1 ,;|\"'=-#[]{}:\\é猫", max_size=12))
def test_any_sentence_reads_back_or_is_refused(tmp_path_factory, text):
    file = LabelFile(path := tmp_path_factory.mktemp("l") / "l.csv")
    file.add(CAR)
    label = Label("b.mp4", 1, 2, " ".join(f"{text} a".split()))
    try:
        file.add(label)
    except CaemError:
        assert "##" in text and labels_in(file) == [CAR]
    else:
        assert as_trained(path)[1] == ("b.mp4", 1, 2, label.query)


@pytest.mark.parametrize("query", ["[1, 2]", '{"a": 1}', "x 1 2 ## y"])
def test_a_sentence_that_would_spoil_the_file_is_refused(tmp_path, query):
    with pytest.raises(CaemError, match="Use plain words"):
        LabelFile(tmp_path / "l.csv").add(Label("a.mp4", 1, 2, query))
    assert not (tmp_path / "l.csv").exists()


def test_a_deleted_row_comes_back_with_its_cells_after_a_restart(write):
    path = write("l.csv", 'video,start,end,query,note,note\na.mp4,1,2,x,"one\ntwo",b\nb.mp4,3,4,y,,\n')
    LabelFile(path).delete(name := Label("a.mp4", 1, 2, "x").id)
    assert path.read_text() == "video,start,end,query,note,note\nb.mp4,3,4,y,,\n"
    file = LabelFile(path)
    assert [(removed.id, removed.elsewhere) for removed in file.removed()] == [(name, False)]
    file.restore(name)
    file.restore(name)
    assert path.read_text().endswith('y,,\na.mp4,1,2,x,"one\ntwo",b\n') and file.removed() == []


def test_one_of_two_equal_rows_can_be_deleted_and_restored(write):
    file = LabelFile(path := write("l.csv", "video,start,end,query,by\na.mp4,1,2,x,first\na.mp4,1,2,x,second\n"))
    file.delete(next(iter(file.read().rows)))
    assert path.read_text().splitlines()[1:] == ["a.mp4,1,2,x,second"]
    file.restore(file.removed()[0].id)
    assert path.read_text().splitlines()[1:] == ["a.mp4,1,2,x,second", "a.mp4,1,2,x,first"]
    assert file.removed() == []


def test_edits_in_a_spreadsheet_are_kept_and_a_stale_edit_is_refused(write):
    file = LabelFile(path := write("l.csv", "video,start,end,query\na.mp4,1,2,x\nb.mp4,3,4,y\n"))
    first, second = file.read().rows
    path.write_text("video,start,end,query,note\nb.mp4,3.00,4,y,checked\na.mp4,1,2.5,x,\n")
    file.change(second, Label("b.mp4", 3, 5, "y"))
    for stale in (lambda: file.change(first, Label("a.mp4", 0, 2, "x")), lambda: file.delete(first)):
        with pytest.raises(CaemError, match="changed or deleted, perhaps in another tab"):
            stale()
    assert path.read_text() == "video,start,end,query,note\nb.mp4,3.00,5,y,checked\na.mp4,1,2.5,x,\n"


def test_a_label_that_a_spreadsheet_saved_over_can_be_restored(write):
    file = LabelFile(path := write("l.csv", old := "video,start,end,query\na.mp4,1,2,x\n"))
    file.add(CAR)
    path.write_text(old + "c.mp4,5,6,typed\n")
    assert [(removed.label, removed.elsewhere) for removed in file.removed()] == [(CAR, True)]
    file.restore(CAR.id)
    assert [label.query for label in labels_in(file)] == ["x", "typed", "a car turns"]


def test_a_save_in_the_middle_of_ours_is_kept(write, monkeypatch):
    file, fsync = LabelFile(path := write("l.csv", "video,start,end,query\n")), os.fsync

    def save_meanwhile(descriptor):
        path.write_text("video,start,end,query\nc.mp4,5,6,typed\n")
        monkeypatch.setattr(os, "fsync", fsync)

    monkeypatch.setattr(os, "fsync", save_meanwhile)
    file.add(CAR)
    assert [label.query for label in labels_in(file)] == ["typed", "a car turns"]


def test_two_servers_lose_no_label(tmp_path):
    servers = [LabelFile(tmp_path / "l.csv") for _ in range(2)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: servers[n % 2].add(Label("a.mp4", n, n + 1, "x")), range(40)))
    assert sorted(start for _, start, _, _ in as_trained(tmp_path / "l.csv")) == list(range(40))


def test_a_full_disk_leaves_the_file_whole(write, monkeypatch):
    file = LabelFile(path := write("l.csv", before := "video,start,end,query\na.mp4,1,2,x\n"))

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"l\.csv"):
        file.add(CAR)
    assert path.read_text() == before and file.removed() == []


def test_a_link_and_the_permissions_stay(write, tmp_path):
    (path := write("real.csv", "video,start,end,query\n")).chmod(0o640)
    (link := tmp_path / "link.csv").symlink_to(path)
    LabelFile(link).add(CAR)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640 and len(as_trained(path)) == 1


@pytest.mark.parametrize("content", ['[{"video": "a", "start": 1}]', "name,age\nx,3\n", b"\x89HDF\r\n\x1a\n\0\0\x81"])
def test_another_kind_of_file_is_never_written(write, content):
    before = (path := write("l.csv", content)).read_bytes()
    with pytest.raises(CaemError, match="--labels"):
        LabelFile(path).add(CAR)
    assert path.read_bytes() == before
