"""The file of labels, under made-up lists of videos and with no server."""

import codecs
import concurrent.futures
import csv
import errno
import json
import os
import shutil
import subprocess

import hypothesis
import pytest
from hypothesis import strategies as st

from caem_jax import CaemError
from caem_jax.readers.annotations import read_annotations

pytest.importorskip("fastapi", reason="needs the web extra")

from caem_jax.readers.sheet import SheetOptions
from caem_jax.search.index.ready import IndexedVideo
from caem_jax.web.labels.footage import VideoSnapshot
from caem_jax.web.labels.label_file import LabelFile
from caem_jax.web.labels.labelling import LabelService
from caem_jax.web.schemas import LabelChange, NewLabel

HEADER = "video,start,end,query\n"
A, B, C = (letter * 16 for letter in "abc")
FOLDER = {"a.mp4": A, "b.mp4": B}


class Labels(LabelService):
    """As a server that has just started, and has looked at a folder of {path: footage}. Each video lasts 100 s."""

    def __init__(self, path, folder=FOLDER, **options):
        super().__init__(LabelFile(path, SheetOptions(**options)), lambda: self.videos)
        self.rescan(folder)

    def rescan(self, folder):
        self.videos = VideoSnapshot(
            [IndexedVideo(footage, path, 100) for path, footage in folder.items()], settled=True
        )
        self.follow(self.videos)

    def save(self, footage=A, start=2.5, end=9, query="a car turns"):
        return self.add(NewLabel(video_id=footage, start=start, end=end, query=query))

    def edit(self, number, **values):
        return self.change(self.ids()[number], LabelChange(**values))

    def ids(self):
        return [label.id for label in self.all().labels]

    def listed(self, *names):
        return [tuple(getattr(label, name) for name in names) for label in self.all().labels]

    def notices(self):
        return " ".join(notice.text for notice in self.all().notices)


def as_trained(path, **options):
    return [(query.video, *query.windows[0], query.sentence) for query in read_annotations(path, **options).queries]


def test_a_new_file_is_a_plain_table_that_training_reads(tmp_path):
    labels = Labels(path := tmp_path / "new" / "moments.csv")
    assert labels.ids() == [] and not path.parent.exists()
    assert labels.save() == labels.save()
    assert path.read_bytes() == b"video,start,end,query\na.mp4,2.5,9,a car turns\n"
    assert as_trained(path) == [("a.mp4", 2.5, 9.0, "a car turns")]


@pytest.mark.parametrize(
    "encoding, mark", [("utf-8", b""), ("utf-8", codecs.BOM_UTF8), ("cp1252", b""), ("utf-16-be", codecs.BOM_UTF16_BE)]
)
def test_other_cells_keep_their_bytes(write, encoding, mark):
    head = "My notes\r\nCaption;Who;File;From;To\r\n"
    rest = '# a comment\r\n"un café";"two\r\nlines" ; b.mp4 ;0,5;3,25\r\nto do;me;c.mp4;;\r\n'
    path = write("l.csv", mark + (head + ' "first";=A1; a.mp4 ;1,5;0:04\r\n' + rest).encode(encoding))
    labels = Labels(path)
    assert labels.listed("video", "start", "end", "query") == [
        ("a.mp4", 1.5, 4, "first"),
        ("b.mp4", 0.5, 3.25, "un café"),
    ]
    assert labels.all().unread_lines == [7] and "Line 7: no start or end" in labels.notices()
    labels.edit(0, start=1.75, end=65.5, query="second")
    labels.save()
    expected = head + ' "second";=A1; a.mp4 ;1,75;1:05,5\r\n' + rest + "a car turns;;a.mp4;2,5;9\r\n"
    assert path.read_bytes() == mark + expected.encode(encoding)


WORDS = {
    "cp1250": ["mężczyzna otwiera drzwi", "żółty samochód skręca", "człowiek siada na krześle"],
    "cp1251": ["человек открывает дверь", "женщина пьёт кофе", "собака бежит"],
    "cp1252": ["un garçon ouvre la fenêtre", "el niño abre la puerta", "it’s a café"],
    "gbk": ["一个人打开门", "女人喝咖啡", "汽车左转"],
    "cp932": ["男がドアを開ける", "猫が跳ぶ", "車が左に曲がる"],
    **{utf: ["猫が跳ぶ", "naïve 😀", "собака"] for utf in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le")},
}


@st.composite
def tables(draw):
    """The way that a file is written, as a function from rows to its bytes, with words that it can hold."""
    encoding = draw(st.sampled_from(list(WORDS)))
    separator, ending = draw(st.sampled_from(",;\t|")), draw(st.sampled_from(["\n", "\r\n", "\r"]))
    order = draw(st.permutations(["video", "start", "end", "query", "note"]))
    mark = "." if separator == "," else draw(st.sampled_from(".,"))
    scale, unit = draw(st.sampled_from([(1, ""), (1000, "_ms")]))
    opening = draw(st.sampled_from(["", "\ufeff"])) if encoding.startswith("utf") else ""
    opening += draw(st.sampled_from(["", f"My labels{ending}{ending}"]))
    closing = draw(st.sampled_from(["", ending, ending * 2, f"{ending}# the end{ending}", f"{ending}\x1a"]))

    def content(rows):
        lines = [separator.join(name + unit * (name in ("start", "end")) for name in order)]
        for row in rows:
            times = {side: f"{row[side] * scale:g}".replace(".", mark) for side in ("start", "end")}
            cells = (row.get("styles", {}).get(name, "{}").format((row | times)[name]) for name in order)
            lines.append(separator.join(cells))
        return (opening + ending.join(lines) + closing).encode(encoding)

    return content, WORDS[encoding]


STYLES = st.dictionaries(
    st.sampled_from(["video", "start", "end", "query"]), st.sampled_from(['"{}"', " {} ", ' "{}"'])
)
NOTES = st.sampled_from(["", "checked", '"two\r\nlines"', '"a ""b"", c;\td|"', "  spaced "])
EDITS = st.tuples(st.sampled_from(["add", "start", "query", "delete", "rename", "restart"]), st.integers(0, 99))


@hypothesis.settings(max_examples=60)
@hypothesis.given(tables(), st.lists(st.tuples(STYLES, NOTES), min_size=3, max_size=4), st.lists(EDITS, max_size=6))
def test_edits_change_only_their_own_bytes_and_all_can_be_undone(tmp_path_factory, table, looks, edits):
    content, words = table
    rows = [
        {"video": "a.mp4", "start": n + 0.5, "end": 50.25, "query": words[n % 3], "note": note, "styles": styles}
        for n, (styles, note) in enumerate(looks)
    ]
    (path := tmp_path_factory.mktemp("l") / "l.csv").write_bytes(content(rows))
    folder = {"a.mp4": A}
    labels, earlier = Labels(path, folder), []
    for turn, (edit, number) in enumerate(edits):
        number %= len(rows)
        before = [dict(row) for row in rows]
        if edit == "add":
            labels.save(A, 10 + turn, 60.5, words[number % 3])
            rows.append(
                {"video": rows[0]["video"], "start": 10 + turn, "end": 60.5, "query": words[number % 3], "note": ""}
            )
        elif edit == "delete" and len(rows) > 1:
            labels.delete(labels.ids()[number])
            del rows[number]
        elif edit in ("start", "query"):
            rows[number][edit] = 20.75 + turn if edit == "start" else f"{words[turn % 3]} {turn}"
            labels.edit(number, **{edit: rows[number][edit]})
        elif edit == "rename":
            labels.rescan(folder := {f"day{turn}/a.mp4": A})
            for row in [*rows, *before, *(row for version in earlier for row in version)]:
                row["video"] = f"day{turn}/a.mp4"
        else:
            labels = Labels(path, folder)
        earlier += [before] if before != rows else []
        assert path.read_bytes() == content(rows)
    labels = Labels(path, folder)
    for version in reversed(earlier):
        labels.undo(None)
        assert path.read_bytes() == content(version)
    assert labels.all().last_change is None


def test_a_letter_with_two_codes_keeps_its_own(write):
    name = b"\xfb\xfc\x8b\xb4"  # Python reads the first two bytes as a letter that it writes otherwise.
    rows = "".join(f"a.mp4,1,2,{words},\n" for words in WORDS["cp932"])
    path = write("l.csv", before := f"video,start,end,query,by\n{rows}".encode("cp932")[:-1] + name)
    Labels(path).edit(2, end=3)
    assert path.read_bytes() == b",1,3,".join(before.rsplit(b",1,2,", 1))


@pytest.mark.parametrize("encoding", ["cp1250", "cp1251", "cp1252"])
def test_a_sentence_that_the_encoding_lacks_is_refused_and_converts_nothing(write, encoding):
    path = write("l.csv", HEADER + "".join(f"a.mp4,1,2,{words}\n" for words in WORDS[encoding]), encoding)
    before, labels = path.read_bytes(), Labels(path)
    assert f"read as windows-{encoding[2:]}" in labels.notices().lower()
    with pytest.raises(CaemError, match=r"cannot hold '猫'.*Save the file as UTF-8"):
        labels.save(query="a 猫")
    assert path.read_bytes() == before


def test_a_given_encoding_settles_a_file_with_too_few_letters_to_tell(write):
    path = write("l.csv", before := HEADER + "a.mp4,1,2,a door opens\n" * 40 + "a.mp4,3,4,kawę\n", "cp1250")
    Labels(path, encoding="cp1250").save(query="żółw")
    assert path.read_bytes() == (before + "a.mp4,2.5,9,żółw\n").encode("cp1250")


@pytest.mark.parametrize(
    "content, options, added",
    [
        ("video;start;end;query\na.mp4;6,400;17,3;x\n", {}, "a.mp4;2,5;65;y"),
        ("video;start;end;query\na.mp4;6;17;x\n", {}, "a.mp4;2,5;65;y"),
        ("video;start;end;query\na.mp4;6.400;17.300;x\n", {}, "a.mp4;2.5;65;y"),
        ("video,start_ms,end_ms,query\na.mp4,6400,17300,x\n", {}, "a.mp4,2500,65000,y"),
        (HEADER + "a.mp4,6400,17300,x\n", {"unit": "ms"}, "a.mp4,2500,65000,y"),
        (HEADER + "a.mp4,6400 ms,17300 ms,x\n", {}, "a.mp4,2500 ms,65000 ms,y"),
        (HEADER + "a.mp4,160,430,x\n", {"unit": "frames:10"}, "a.mp4,25,650,y"),
        (HEADER + "a.mp4,00:00:06.4,00:00:17.3,x\n", {}, "a.mp4,00:00:02.5,00:01:05,y"),
    ],
)
def test_a_new_time_takes_the_files_unit_and_decimal_mark(write, content, options, added):
    Labels(path := write("l.csv", content), **options).save(A, 2.5, 65, "y")
    assert path.read_text() == f"{content}{added}\n" and as_trained(path, **options)[-1] == ("a.mp4", 2.5, 65, "y")


@pytest.mark.parametrize(
    "rows, message",
    [
        ("a.mp4;6,400;17,300;x\n", "line 2, column 'start': '6,400' could be 6.400 or 6400"),
        ("a.mp4;6400;17300;x\n", "may be in ms. Give their unit with unit='UNIT'"),
    ],
)
def test_times_in_doubt_get_the_readers_message_and_no_others_among_them(write, rows, message):
    labels = Labels(path := write("l.csv", before := "video;start;end;query\n" + rows))
    assert message in labels.notices()
    with pytest.raises(CaemError, match=message):
        labels.save(A, 3, 9)
    assert path.read_text() == before


def test_only_what_was_changed_is_rounded(write):
    labels = Labels(path := write("l.csv", HEADER + "a.mp4,1.23456,100.789,x\n"))
    labels.edit(0, start=1.23456, end=100.789, query="y")
    assert path.read_text() == HEADER + "a.mp4,1.23456,100.789,y\n"
    labels.edit(0, start=2.347)
    assert path.read_text() == HEADER + "a.mp4,2.35,100.789,y\n"


def test_new_rows_get_their_videos_spelling_and_split_and_an_id(write):
    labels = Labels(path := write("l.csv", "qid,video,start,end,query,split\n7,a,1,2,x,test\n7,a,4,5,x,test\n"))
    labels.save(A, 6, 7, "y")
    labels.save(B, 6, 7, "y")
    labels.edit(1, query="z")
    read = [(query.qid, query.video, query.sentence, query.split) for query in read_annotations(path).queries]
    assert read == [
        ("7", "a", "x", "test"),
        ("10", "a", "z", "test"),
        ("8", "a", "y", "test"),
        ("9", "b.mp4", "y", "train"),
    ]


@pytest.mark.parametrize("query", ['=HYPERLINK("x")', "+1 goal", "-5 degrees", "@home", "'=quoted", "a;=1+1", "'tis"])
def test_a_formula_stays_text_and_training_reads_it_unchanged(tmp_path, query):
    labels = Labels(path := tmp_path / "l.csv", {"=cmd.mp4": A})
    labels.save(A, 1, 2, query)
    assert not any(cell.startswith(tuple("=+-@")) for row in csv.reader(path.read_text().splitlines()) for cell in row)
    assert labels.listed("video", "query", "video_id") == [("=cmd.mp4", query, A)]
    assert as_trained(path) == [("./=cmd.mp4", 1, 2, query)]


@hypothesis.settings(max_examples=60)
@hypothesis.given(st.text("ab1 ,;|\"'=-#[]{}:\\é猫", max_size=12))
def test_any_sentence_reads_back_or_is_refused(tmp_path_factory, text):
    labels = Labels(path := tmp_path_factory.mktemp("l") / "l.csv")
    labels.save()
    try:
        labels.save(B, 1, 2, f"{text} a")
    except CaemError:
        assert "##" in text and len(labels.ids()) == 1
    else:
        assert as_trained(path)[1] == ("b.mp4", 1, 2, " ".join(f"{text} a".split()))


@pytest.mark.parametrize("query", ["[1, 2]", '{"a": 1}', "x 1 2 ## y"])
def test_a_sentence_that_would_spoil_the_file_is_refused(tmp_path, query):
    with pytest.raises(CaemError, match="Use plain words"):
        Labels(tmp_path / "l.csv").save(query=query)
    assert not (tmp_path / "l.csv").exists()


@pytest.mark.parametrize("way", ["restore", "save again"])
def test_a_deleted_row_comes_back_with_its_cells_after_a_restart(write, way):
    path = write("l.csv", 'video,start,end,query,note,note\na.mp4,1,2,x,"one\ntwo",b\nb.mp4,3,4,y,,\n')
    Labels(path).delete(name := Labels(path).ids()[0])
    assert path.read_text() == "video,start,end,query,note,note\nb.mp4,3,4,y,,\n"
    labels = Labels(path)
    assert [(removed.id, removed.elsewhere) for removed in labels.all().removed] == [(name, False)]
    for _ in range(2):
        labels.restore(name) if way == "restore" else labels.save(A, 1, 2, "x")
    assert path.read_text().endswith('y,,\na.mp4,1,2,x,"one\ntwo",b\n') and labels.all().removed == []


def test_two_equal_rows_can_both_be_deleted_and_restored(write):
    labels = Labels(path := write("l.csv", "video,start,end,query,by\na.mp4,1,2,x,first\na.mp4,1,2,x,second\n"))
    for _ in range(2):
        labels.delete(labels.ids()[0])
    for removed in labels.all().removed:
        labels.restore(removed.id)
    assert sorted(path.read_text().splitlines()[1:]) == ["a.mp4,1,2,x,first", "a.mp4,1,2,x,second"]
    assert labels.all().removed == []


def test_an_undo_keeps_what_a_spreadsheet_has_added_and_what_it_takes_away(write):
    labels = Labels(path := write("l.csv", HEADER + "a.mp4,1,2,x\nb.mp4,1,2,p\n"))
    labels.edit(0, query="y")
    labels.edit(1, query="q")
    path.write_text("video;start;end;query;note\nb.mp4;1;2;r;\na.mp4;1;2;y;checked\n")
    with pytest.raises(CaemError, match="that step was skipped"):
        labels.undo(None)
    labels.undo(None)
    assert path.read_text() == "video;start;end;query;note\nb.mp4;1;2;r;\na.mp4;1;2;x;checked\n"
    assert sorted(removed.query for removed in labels.all().removed) == ["p", "q", "y"]


def test_edits_in_a_spreadsheet_are_kept_and_a_stale_edit_is_refused(write):
    labels = Labels(path := write("l.csv", HEADER + "a.mp4,1,2,x\nb.mp4,3,4,y\n"))
    first, second = labels.ids()
    path.write_text("video,start,end,query,note\nb.mp4,3.00,4,y,checked\na.mp4,1,2.5,x,\n")
    labels.change(second, LabelChange(end=5))
    for stale in (lambda: labels.change(first, LabelChange(start=0)), lambda: labels.delete(first)):
        with pytest.raises(CaemError, match="changed or deleted, perhaps in another tab"):
            stale()
    assert path.read_text() == "video,start,end,query,note\nb.mp4,3.00,5,y,checked\na.mp4,1,2.5,x,\n"


def test_a_label_that_a_spreadsheet_saved_over_can_be_restored_after_its_notice_is_dismissed(write):
    labels = Labels(path := write("l.csv", old := HEADER + "a.mp4,1,2,x\n"))
    saved = labels.save()
    path.write_text(old + "b.mp4,5,6,typed\n")
    assert "Another program has changed or removed 1 label" in labels.notices()
    labels.dismiss()
    labels = Labels(path)
    assert not labels.notices() and [(each.id, each.elsewhere) for each in labels.all().removed] == [(saved.id, True)]
    labels.restore(saved.id)
    assert labels.listed("query") == [("x",), ("typed",), ("a car turns",)]


@pytest.mark.parametrize(
    "folder, names",
    [
        ({"day1/a.mp4": A, "day1/b.mp4": B}, ("day1/a.mp4", "day1/b")),
        ({"b.mp4": A, "a.mp4": B}, ("b.mp4", "a")),
        ({"a copy.mp4": A, "a.mp4": A, "b.mp4": B}, ("a.mp4", "b")),
        ({"a.mp4": C, "old.mp4": A, "b.mp4": B}, ("old.mp4", "b")),
    ],
    ids=["moved", "swapped", "copied", "replaced"],
)
def test_labels_follow_their_footage_in_their_video_cells_alone(write, folder, names):
    content = 'video,start,end,query\r\n{0}, 1.00,2,"x"\r\n{1},3,4,y\r\n{0},,,to do\r\n'
    Labels(path := write("l.csv", old := content.format("a.mp4", "b")))
    labels = Labels(path, folder)
    assert path.read_bytes().decode() == content.format(*names) and labels.listed("video_id") == [(A,), (B,)]
    path.write_bytes(old.encode())  # A spreadsheet saves the copy that it has had open all along.
    assert labels.listed("video_id") == [(A,), (B,)]


def test_a_loose_name_waits_for_the_whole_folder_and_is_left_as_it_is(write):
    labels = Labels(path := write("l.csv", before := HEADER + "cam.mp4,1,2,x\n"), {})
    labels.videos = VideoSnapshot([IndexedVideo(B, "old/day1/cam.mp4", 100)])
    assert labels.listed("video_id", "problem") == [(None, "the video is not indexed yet")]
    labels.rescan({"day1/cam.mp4": A})
    assert labels.listed("video_id") == [(A,)] and path.read_text() == before


def test_a_label_adopts_no_file_that_the_index_only_remembers(write):
    labels = Labels(write("l.csv", HEADER + "a.mp4,1,2,x\n"), {})
    labels.videos = VideoSnapshot([IndexedVideo(B, "a.mp4", 100)], is_there=lambda _: False)
    assert labels.listed("video_id") == [(None,)]


def test_two_cards_with_the_same_names_keep_their_own_labels(write):
    Labels(path := write("l.csv", before := HEADER + "a.mp4,1,2,x\n"))
    labels = Labels(path, {"a.mp4": C})
    assert labels.listed("video_id") == [(None,)] and path.read_text() == before
    path.write_text(HEADER + "a.mp4,1,2,edited in a spreadsheet\n")
    assert "missing for 1 label (a.mp4)" in labels.notices() and labels.listed("video_id") == [(None,)]
    labels.save(C, 1, 2, "edited in a spreadsheet")
    assert labels.listed("video", "video_id") == [("a (aaaaaaaa).mp4", None), ("a.mp4", C)]
    assert Labels(path).listed("video", "video_id") == [("a.mp4", A), ("a (cccccccc).mp4", None)]


@pytest.mark.parametrize("name", ["a.mp4", "new.mp4"])
def test_labels_are_linked_by_hand_and_that_is_undone(write, name):
    content = "qid,video,start,end,query\n1,{0},1,2,x\n1,{0},3,4,x\n2,gone.mp4,3,4,y\n"
    Labels(path := write("l.csv", content.format("a.mp4")))
    labels = Labels(path, {name: C})
    labels.edit(0, video_id=C, whole_video=True)
    assert Labels(path, {name: C}).listed("video_id") == [(C,), (C,), (None,)] and path.read_text() == content.format(
        name
    )
    labels.undo(None)
    assert labels.listed("video_id") == [(None,)] * 3 and path.read_text() == content.format("a.mp4")


def test_a_label_follows_even_where_its_row_cannot_be_written(write):
    (path := write("l.csv", before := HEADER + "a.mp4,1,2,x\n")).chmod(0o444)
    Labels(path)
    labels = Labels(path, {"new.mp4": A})
    assert labels.listed("video_id") == [(A,)] and "read-only" in labels.notices() and path.read_text() == before


def test_a_name_that_the_encoding_lacks_holds_up_no_other_rename(write):
    path = write("l.csv", HEADER + "a.mp4,1,2,żółty wóz\nb.mp4,3,4,ręka\n", "cp1250")
    labels = Labels(path, encoding="cp1250")
    labels.rescan({"車.mp4": A, "c.mp4": B})
    assert labels.listed("video", "video_id") == [("a.mp4", A), ("c.mp4", B)]
    assert "a.mp4 is now 車.mp4, which" in labels.notices()


def test_the_first_formats_history_opens_whole(write):
    path = write("l.csv", "video,start,end,query,by\na.mp4,1,2,x,first\n")
    rows = {
        "1111111111111111-2": {"label": {"video": "a.mp4", "start": 1, "end": 2, "query": "x"}, "deleted": True},
        "2222222222222222": {"label": {"video": "b.mp4", "start": 3, "end": 4, "query": "y"}, "deleted": False},
    }
    rows = {name: row | {"cells": {"by": "second"}} for name, row in rows.items()}
    write("l.csv.caem/history.json", json.dumps({"format_version": 1, "rows": rows}))
    Labels(path)
    labels = Labels(path, {"a.mp4": A, "new.mp4": B})
    assert [(removed.query, removed.elsewhere) for removed in labels.all().removed] == [("y", True), ("x", False)]
    for removed in labels.all().removed:
        labels.restore(removed.id)
    assert path.read_text().splitlines()[2:] == ["new.mp4,3,4,y,second", "a.mp4,1,2,x,second"]


@pytest.mark.parametrize("name", ["history.json", "footage.json"])
@pytest.mark.parametrize(
    "damage", ["", '{"format_version": 1, "ro', "[]", '{"format_version": 1, "rows": 3, "labels": 3}']
)
def test_a_damaged_record_is_set_aside_with_a_warning(write, tmp_path, name, damage):
    path = write("l.csv", HEADER + "a.mp4,1,2,x\n")
    write(f"l.csv.caem/{name}", damage)
    labels = Labels(path)
    labels.save()
    (aside,) = tmp_path.glob("l.csv.caem/*.damaged")
    assert len(labels.ids()) == 2 and aside.read_text() == damage and f"{name} was damaged" in labels.file.warnings()[0]


def test_a_newer_history_is_refused_and_left_alone(write):
    history = write("l.csv.caem/history.json", '{"format_version": 3}')
    with pytest.raises(CaemError, match="Upgrade"):
        Labels(write("l.csv", HEADER)).save()
    assert history.read_text() == '{"format_version": 3}'


@pytest.mark.parametrize("restarted", [False, True])
def test_nothing_is_saved_into_an_empty_mount_point(write, tmp_path, monkeypatch, restarted):
    path, drive, is_mount = write("drive/l.csv", HEADER + "a.mp4,1,2,x\n"), tmp_path / "drive", os.path.ismount
    with monkeypatch.context() as mounted:
        mounted.setattr(os.path, "ismount", lambda place: (restarted and str(place) == str(drive)) or is_mount(place))
        labels = Labels(path)
    drive.rename(tmp_path / "away")
    drive.mkdir()
    labels = Labels(path) if restarted else labels
    for use in (labels.all, labels.save):
        with pytest.raises(CaemError, match="its drive is not mounted"):
            use()
    assert not list(drive.iterdir())
    (tmp_path / "away").replace(drive)
    labels.save()
    assert len(labels.ids()) == 2


def test_a_save_in_the_middle_of_ours_is_kept(write, monkeypatch):
    labels, fsync = Labels(path := write("l.csv", HEADER)), os.fsync

    def save_meanwhile(descriptor):
        path.write_text(HEADER + "b.mp4,5,6,typed\n")
        monkeypatch.setattr(os, "fsync", fsync)

    monkeypatch.setattr(os, "fsync", save_meanwhile)
    labels.save()
    assert labels.listed("query") == [("typed",), ("a car turns",)]
    labels.undo(None)
    assert labels.all().last_change is None


def test_two_servers_lose_no_label(tmp_path):
    servers = [Labels(tmp_path / "l.csv") for _ in range(2)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: servers[n % 2].save(A, n, n + 2), range(40)))
    assert sorted(start for _, start, _, _ in as_trained(tmp_path / "l.csv")) == list(range(40))


@pytest.mark.parametrize("failing", range(3))
def test_a_full_disk_leaves_the_file_and_its_history_whole(write, monkeypatch, failing):
    labels, calls = Labels(path := write("l.csv", before := HEADER + "a.mp4,1,2,x\n")), []

    def sync(_):
        calls.append(1)
        if len(calls) == failing + 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(OSError, match=r"l\.csv"):
        labels.save()
    assert path.read_text() == before and labels.all().removed == [] and labels.all().last_change is None


@pytest.mark.parametrize("mode, folder_mode", [(0o600, 0o700), (0o664, 0o775)])
def test_a_link_the_mode_and_the_owner_stay_and_the_history_gets_them(write, tmp_path, mode, folder_mode):
    (path := write("real.csv", HEADER)).chmod(mode)
    owner = (1234, 5678) if os.geteuid() == 0 else (path.stat().st_uid, path.stat().st_gid)
    os.chown(path, *owner)
    (link := tmp_path / "link.csv").symlink_to(path)
    Labels(link).save()
    assert link.is_symlink() and len(as_trained(path)) == 1
    workdir = tmp_path / "real.csv.caem"
    for place in (path, workdir, workdir / "history.json", workdir / "footage.json"):
        status = place.stat()
        assert (status.st_mode & 0o777, status.st_uid, status.st_gid) == (
            folder_mode if place.is_dir() else mode,
            *owner,
        )


@pytest.mark.parametrize("content", ['[{"video": "a", "start": 1}]', "name,age\nx,3\n", b"\x89HDF\r\n\x1a\n\0\0\x81"])
def test_another_kind_of_file_is_never_written(write, content):
    before = (path := write("l.csv", content)).read_bytes()
    with pytest.raises(CaemError, match=r"`labels`|which argument"):
        Labels(path).save()
    assert path.read_bytes() == before


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
def test_a_round_trip_through_a_spreadsheet_loses_nothing(write, tmp_path):
    rows = "".join(f"a.mp4;{n},5;9;{words};uwaga\r\n" for n, words in enumerate(WORDS["cp1250"]))
    labels = Labels(path := write("l.csv", "video;start;end;query;note\r\n" + rows, "cp1250"))
    for query in ('=1+1 żółw; "raz", dwa', "-5 stopni"):
        labels.save(B, 1.25, 65.5, query)
    before = labels.all().labels
    dialect = "Text - txt - csv (StarCalc):59,34,33,1,,1045"  # semicolons, Windows-1250 and Polish numbers
    office = ["soffice", f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}", "--headless"]
    environment = os.environ | {"LC_ALL": "pl_PL.UTF-8"}
    for step in ([f"--infilter={dialect}", "--convert-to", "ods", path], ["--convert-to", f"csv:{dialect}", "l.ods"]):
        subprocess.run([*office, *step], cwd=tmp_path, env=environment, check=True, capture_output=True)
    assert b"\r" not in path.read_bytes(), "LibreOffice has written the file in its own way"
    assert labels.all().labels == before and labels.all().removed == []
    labels.undo(None)
    assert [query for *_, query in as_trained(path)] == [label.query for label in before[:-1]]


@pytest.mark.parametrize("before", [None, HEADER + "b.mp4,1,2,plain\n"])
def test_the_first_accent_marks_the_file_as_utf_8(write, tmp_path, before):
    labels = Labels(path := write("l.csv", before) if before else tmp_path / "l.csv")
    for query in ("un café", "a 猫"):
        labels.save(query=query)
    assert path.read_bytes() == f"\ufeff{before or HEADER}a.mp4,2.5,9,un café\na.mp4,2.5,9,a 猫\n".encode()
    assert as_trained(path)[-1] == ("a.mp4", 2.5, 9, "a 猫")
    for _ in range(2):
        Labels(path).undo(None)
    assert path.read_text("utf-8-sig") == (before or HEADER)


def test_a_given_code_page_gets_no_mark(write):
    Labels(path := write("l.csv", HEADER), encoding="cp1252").save(query="un café")
    assert path.read_bytes() == f"{HEADER}a.mp4,2.5,9,un café\n".encode("cp1252")


@pytest.mark.parametrize("ends", [(450, 60000, 20, 30), (45000, 60000, 20, 30), (1, 0.9, 0.5, 1)])
def test_a_few_odd_ends_keep_no_time_from_being_saved(write, ends):
    labels = Labels(path := write("l.csv", HEADER + "".join(f"a.mp4,0,{end},x{n}\n" for n, end in enumerate(ends))))
    labels.save(B, 3, 9, "y")
    labels.edit(0, end=45)
    assert path.read_text().splitlines()[1::4] == ["a.mp4,0,45,x0", "b.mp4,3,9,y"]


def test_a_mistyped_end_can_be_mended_even_if_all_are_mistyped(write):
    labels = Labels(write("l.csv", HEADER + "a.mp4,40,45000,x\na.mp4,50,60000,y\n"))
    labels.edit(0, end=45)
    labels.edit(1, end=60)
    assert labels.listed("end") == [(45,), (60,)] and not labels.notices()


def test_many_times_up_to_1_are_fractions_unless_they_were_saved_here(write, tmp_path):
    typed = Labels(write("typed.csv", HEADER + "".join(f"a.mp4,0.{n},1,x\n" for n in range(10))))
    with pytest.raises(CaemError, match="may be in fraction"):
        typed.save()
    labels = Labels(tmp_path / "l.csv")
    for n in range(11):
        labels.save(A, 0, 1, f"x{n}")
    assert len(labels.ids()) == 11


def test_linking_to_a_shorter_video_names_every_label_that_lies_past_its_end(write):
    rows = "gone.mp4,1,2,early\ngone.mp4,120,130,late\ngone.mp4,100,101,at the end\nelse.mp4,200,201,other\n"
    labels = Labels(path := write("l.csv", HEADER + rows))
    with pytest.raises(CaemError, match=r"a\.mp4 ends at 100 s, before 2 labels: 'late' at 120 s, 'at the end' at 100"):
        labels.edit(0, video_id=A, whole_video=True)
    assert path.read_text() == HEADER + rows
    assert labels.edit(0, video_id=A).video == "a.mp4"


def test_labels_follow_a_move_that_is_seen_together_with_a_spreadsheets_edit(write):
    labels = Labels(path := write("l.csv", HEADER + "a.mp4,1,2,x\nb.mp4,3,4,y\n"))
    path.write_text(HEADER + "a.mp4,1,2,x\n")
    labels.rescan({"day1/a.mp4": A})
    assert path.read_text() == HEADER + "day1/a.mp4,1,2,x\n"


def test_videos_that_share_a_stem_are_named_before_training(write):
    names = {"cam.mp4": A, "cam.mov": B, "c.mp4": C, "d.mp4": "d" * 16}
    supply = Labels(write("l.csv", HEADER + "".join(f"{name},1,2,x\n" for name in names)), names).all().supply
    assert not supply.enough and "cam.mp4 and cam.mov would both be the video 'cam'. Rename one." in supply.notes[0]
