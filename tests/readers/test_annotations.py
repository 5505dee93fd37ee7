import json
import math

import pytest
from helpers import json_lines

from caem_jax.errors import CaemError
from caem_jax.readers import fields, text
from caem_jax.readers.annotations import read_annotations, read_queries

SENTENCE = "a café door opens"
CSV = f"video,start,end,query,duration\n00607,65.5,70,{SENTENCE},90\n"
SPELLINGS = {
    "activitynet": json.dumps(
        {"00607": {"duration": 90, "timestamps": [[65.5, 70]], "sentences": [f" {SENTENCE}\n"], "x": 1}}
    ),
    "charades_cd": json.dumps(
        {"00607": {"video_duration": 90, "framestamps": [[1, 2]], "timestamps": [[65.5, 70]], "sentences": [SENTENCE]}}
    ),
    "tacos": json.dumps({"00607": {"fps": 10, "num_frames": 900, "timestamps": [[655, 700]], "sentences": [SENTENCE]}}),
    "moment_detr": json_lines(
        {"qid": 1, "vid": "00607", "query": SENTENCE, "duration": 90, "relevant_windows": [[65.5, 70]]}
    ),
    "array_of_text": json.dumps(
        [{"Video ID": "00607", "Sentence": SENTENCE, "duration": "90", "start": "65,5", "end": "70"}], indent=1
    ),
    "csv": CSV,
    "pasted": f"// exported\n```csv\n{CSV}```\n",
    "utf8_mark_and_crlf": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "colour_codes": "\x1b[31m\x1b[0m\x1b[1m\n" + CSV,
    "old_mac": CSV.replace("\n", "\r"),
    "windows_1252": CSV.encode("cp1252"),
    "utf16_tsv": CSV.replace(",", "\t").encode("utf-16"),
    "utf16_unmarked": CSV.encode("utf-16-le"),
    "decimal_commas": "sep=;\n" + CSV.replace(",", ";").replace("65.5", "65,5"),
    "titled": "My moments,,\n\n" + CSV.replace("\n0", "\n,,,,\n0") + "\n\n",
    "reordered": f'Caption , "End Time (s)" , Video_Name , START , Length\n"{SENTENCE}" , 70 s , 00607 , 65.5 , 90\n',
    "clock_times": f"video,start,end,query,duration\n00607,1:05.5,00:01:10,{SENTENCE},1:30\n",
    "milliseconds": f"video,start_ms,end_ms,query,duration\n00607,65500,70000,{SENTENCE},90\n",
    "index_column": f',video,start,end,query,duration,\n0,"=""00607""",65.5,70,{SENTENCE},90,\n',
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_query(write, name):
    (query,) = read_annotations(write("file.dat", SPELLINGS[name])).queries
    assert query[1:5] == ("00607", SENTENCE, 90, ((65.5, 70),))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("Charades_v1_test.csv", 'id,script,length\n50E06,"a, b",30.5\n'),
        ("charades.json", '{"50E06": {"duration": 30.5}}'),
    ],
)
def test_charades_sta_finds_its_durations_beside_it(write, name, content):
    path = write("sta_test.txt", "50E06 1.5 40##person sits.\n")
    assert math.isnan(read_annotations(path).queries[0].duration)
    write(name, content)
    assert read_annotations(path).queries[0][1:5] == ("50E06", "person sits.", 30.5, ((1.5, 30.5),))


def test_dirty_rows_are_clipped_or_named_and_dropped(write):
    rows = ["a,1,6,x,4", "a,5,7,x,4", "b,0,10.4,x,10", "b,3,2,x,10", "b,3,3,x,10", "b,,3,x,10", "b,1,2,?,10"]
    read = read_annotations(write("a.csv", "\n".join(["video,start,end,query,duration", *rows])))
    assert [query.windows for query in read.queries] == [((1, 4),), ((0, 10),)] and len(read.clipped) == 2
    assert list(map(str, read.dropped)) == [
        "a (line 3): starts after the video ends",
        "b (line 5): reversed",
        "b (line 6): empty",
        "b (line 7): no start or end",
        "b (line 8): no words in the query",
    ]


def test_several_windows_and_none(write):
    line = {"qid": 3, "vid": "a_60.0_210.0", "query": "x", "duration": 150}
    assert read_annotations(write("a", json_lines(line))).queries[0].windows == ()
    assert read_annotations(write("a", json_lines(line | {"relevant_windows": [[0, 2], [4, 6]]}))).queries[
        0
    ].windows == ((0, 2), (4, 6))
    assert read_annotations(write("a", "qid,video,start,end,query\n3,a,0,2,x\n3,a,4,6,x\n")).queries[0].windows == (
        (0, 2),
        (4, 6),
    )


def test_a_files_other_numbers_settle_a_thousands_mark(write):
    assert read_annotations(write("a", "video;start;end;query\na;0,5;1,234;x")).queries[0].windows == ((0.5, 1.234),)
    assert read_annotations(write("a", "video;start;end;query\na;0.5;1,234;x")).queries[0].windows == ((0.5, 1234),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("video;start;end;query\na;1;1,234;x", "line 2, column 'end'.*1.234 or 1234"),
        ("video,start,end,query\na,soon,2,x", "line 2, column 'start': 'soon' is not a time"),
        ("video,start,end,query\na,1,2,sits, then stands", "line 2: 5 cells"),
        ('video,start,end,query\na,1,2,"sits\nb,1,2,x', "line 2: a quotation mark"),
        ("video,start,end,query,caption\na,1,2,x,y", "'query' and 'caption'"),
        ("video,start,end,label,description\na,1,2,sits,check this", "'label' and 'description'.* fields="),
        ("video,start,end,query,duration\na,1,2,x,10\na,1,2,x,20", "line 3.*20 s here and 10 s above"),
        ("qid,video,start,end,query\n1,a,1,2,x\n1,b,1,2,y", "line 3.*already names"),
        ("video,start,query\na,1,x", "only one of start and end"),
        ("a,1,2,x", "header row"),
        ("a 1 2##x\nb 1##y", "line 2"),
        ('{"a": {"sentences": ["x"], "timestamps": []}}', "video 'a'"),
        ('{"a": {"sentences": ["x"]}, "a": {"sentences": ["y"]}}', "comes twice"),
        ('{"a": {"sentences": ["x"', "line 1, column"),
        ("<!DOCTYPE html><html>", "web page"),
        (b"PK\x03\x04", "save the sheet as CSV"),
        ("", "empty"),
        ("[" * 100_000, "nested too deeply"),
        ("video,start,end,query\na,1,2," + "x" * 1_000_001, "line 2: longer than the limit"),
        ("video,start,end,query\na,1,2," + "x " * 2_001, "limit of 2,000 words"),
        ("x\n" * (text.MAX_ROWS + 1), "limit of 5,000,000"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_files_get_a_message_with_the_file_and_place(write, content, message):
    with pytest.raises(CaemError, match=f"bad.csv.*{message}"):
        read_annotations(write("bad.csv", content))


def test_id_spellings():
    assert fields.VideoIds(["a"], "").find("a.avi") == "a"
    assert fields.VideoIds(["_x"], "").find("v__x") == "_x"
    assert fields.VideoIds(["v_x"], "").find("x") == "v_x"
    assert fields.VideoIds(["a_60.0_210"], "").find("a_60.0_210.0") is None
    with pytest.raises(CaemError, match="could be a, v_a"):
        fields.VideoIds(["a", "v_a"], "").find("a.avi")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.txt", "sits, then stands\r\n\r\nruns"),
        ("q.csv", 'id,query\n1,"sits, then stands"\n2,runs'),
        ("q.json", '["sits, then stands", "runs"]'),
    ],
)
def test_files_of_queries(write, name, content):
    assert read_queries(write(name, content)) == ["sits, then stands", "runs"]


def test_a_query_without_words_is_refused_at_its_line(write):
    with pytest.raises(CaemError, match="line 2: the query '🚗' has no words"):
        read_queries(write("queries.txt", "a car\n🚗\n"))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-be"])
@pytest.mark.parametrize("sentence", ["man €5 ×", "naïve", "it’s … ½"])
def test_short_text_with_symbols_keeps_its_encoding(write, encoding, sentence):
    (query,) = read_annotations(write("a", f"video,start,end,query\na,1,2,{sentence}\n", encoding)).queries
    assert query.sentence == sentence


LANGUAGES = {
    "cp1250": ["mężczyzna otwiera drzwi", "żółty samochód skręca w lewo", "człowiek siada na krześle"],
    "cp1251": ["человек открывает дверь", "женщина пьёт кофе", "собака бежит"],
    "cp1252": ["un garçon à côté de la fenêtre", "el niño abre la puerta", "ein Mädchen öffnet die Tür"],
    "gbk": ["一个人打开门", "女人喝咖啡", "汽车左转"],
    "cp932": ["男がドアを開ける", "猫が跳ぶ", "車が左に曲がる"],
}


def table_of(sentences):
    return "video,start,end,query\n" + "".join(f"a,{n},{n + 2},{each}\n" for n, each in enumerate(sentences))


@pytest.mark.parametrize("encoding", LANGUAGES)
def test_another_encoding_is_read_right_and_named(caem, write, caplog, encoding):
    sentences = LANGUAGES[encoding]
    path = write("truth.csv", table_of(sentences), encoding)
    assert [query.sentence for query in read_annotations(path).queries] == read_queries(path) == sentences
    assert "truth.csv: It is read as" in caplog.text
    perfect = write("perfect.csv", table_of(sentences))
    scores = json.loads(caem("score", f"--annotations={path}", f"--predictions={perfect}", "--json").out)
    assert scores["mIoU"] == 100 and sum("It is read as" in note for note in scores["notes"]) == 1


def test_a_given_encoding_replaces_the_guess_and_leaves_utf_alone(caem, write):
    content = table_of(["a door opens"] * 40 + ["kawę"])
    path = write("truth.csv", content, "cp1250")
    assert "read as Windows-1252" in read_annotations(path).notes[0]
    for file in (path, write("utf.csv", content)):
        assert read_annotations(file, encoding="windows-1250").queries[-1].sentence == "kawę"
    command = ["score", f"--annotations={path}", f"--predictions={file}", "--json"]
    assert json.loads(caem(*command, "--encoding=windows-1250").out)["missing"] == 0
    assert "'polish' is not an encoding" in caem(*command, "--encoding=polish", status=2).err


def test_a_column_of_classes_beside_the_queries_is_no_rival(write):
    assert read_annotations(write("a", "video,start,end,label,query\na,1,2,c7,sits")).queries[0].sentence == "sits"
