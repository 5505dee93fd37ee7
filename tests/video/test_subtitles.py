import pytest

av = pytest.importorskip("av", reason="needs the video extra")

from made_up_videos import write_scenes  # noqa: E402

from caem_jax import CaemError  # noqa: E402
from caem_jax.video.subtitles import (  # noqa: E402
    MAX_BYTES,
    files_by_video,
    has_sound,
    is_forced,
    read_file,
    read_tracks,
    unpaired,
)

SUBRIP = """1
00:00:05,000 --> 00:00:07,500
{\\an8}<i>Tom</i> &amp; <font color="red">Jerry</font>
live at number
42

2
00:00:01,000 --> 00:00:06,000 X1:10 X2:20
if x < 3, print {x}

in C:\\new

3
00:00:08,000 --> 00:00:09,000

4
01:00:00.250-->00:00:00,000
It was
1984
"""
WEBVTT = """WEBVTT - a talk

STYLE
::cue { color: red }

intro
00:01.000 --> 00:02.000 line:0
<v Ann Lee>Caf&eacute; &lt;b&gt;&nbsp;\u200eopen</v>

NOTE not said

second
00:00:03.000 --> 00:00:04.000
<c.loud>Gate</c>
7
"""
SUBSTATION = """[Script Info]
ScriptType: v4.00+

[Events]
Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text
Comment: 0,0:00:00.00,0:00:01.00,Default,,0,0,0,,not said
Dialogue: 0,0:00:00.00,0:00:01.00,Default,,0,0,0,,{\\p1}m 0 0 l 9 9
Dialogue: 0,0:00:01.50,0:00:02.00,Default,Ann,0,0,0,,{\\b1}Yes,{a note}\\Nwe\\hcan
Dialogue: 1,0:00:01.50,0:00:02.00,Default,Ann,0,0,0,,{\\blur2}Yes,\\Nwe can
"""
AUTOMATIC = """WEBVTT
Kind: captions

00:00:01.000 --> 00:00:02.990 align:start position:0%
\x20
add<00:00:01.500><c> the</c><00:00:02.000><c> salt</c>

00:00:02.990 --> 00:00:03.000 align:start position:0%
add the salt
\x20

00:00:03.000 --> 00:00:05.000 align:start position:0%
add the salt
and<00:00:03.500><c> stir</c>

00:00:05.000 --> 00:00:06.000
add the salt
and stir well

00:00:09.000 --> 00:00:10.000
and stir well
"""
TTML = """<?xml version="1.0"?>
<tt xmlns="http://www.w3.org/ns/ttml"><body><div><p begin="1s" end="2s">Yes</p></div></body></tt>
"""


def srt(*lines):
    return "".join(f"{n + 1}\n00:00:0{n},000 --> 00:00:0{n + 1},000\n{line}\n\n" for n, line in enumerate(lines))


@pytest.mark.parametrize(
    ("name", "content", "cues"),
    [
        (
            "a.srt",
            SUBRIP,
            [
                (1, 6, "if x < 3, print {x} in C:\\new"),
                (5, 7.5, "Tom & Jerry live at number 42"),
                (3600.25, 3602.25, "It was 1984"),
            ],
        ),
        ("a.vtt", WEBVTT, [(1, 2, "Café <b> open"), (3, 4, "Gate 7")]),
        ("misnamed.srt", WEBVTT, [(1, 2, "Café <b> open"), (3, 4, "Gate 7")]),
        ("a.ass", SUBSTATION, [(1.5, 2, "Yes, we can")]),
        ("a.en.vtt", AUTOMATIC, [(1, 3, "add the salt"), (3, 6, "and stir well"), (9, 10, "and stir well")]),
        ("silent.vtt", "WEBVTT\n", []),
        ("teams.vtt", "WEBVTT\n\n0:0:3.120 --> 0:0:5.50\n<v A B>Yes.</v>\n", [(3.12, 5.05, "Yes.")]),
        ("short.srt", "1\n00:00:03,12 --> 00:00:05\nYes.\n", [(3.12, 5, "Yes.")]),
        (
            "arrow.srt",
            srt("9:30 Leeds -> York", "a < b, c > d"),
            [(0, 1, "9:30 Leeds -> York"), (1, 2, "a < b, c > d")],
        ),
        ("gaps.vtt", "WEBVTT\n\n00:01.0 --> 00:02.0\n\na\n\n00:03.0 --> 00:04.0\n\nb", [(1, 2, "a"), (3, 4, "b")]),
        ("few.ass", "[Events]\nFormat: Start, End, Text\nDialogue: 0:00:01.00,0:00:02.00,a, b", [(1, 2, "a, b")]),
        ("a.sbv", "0:00:01.000,0:00:02.500\na\nb\n\n0:00:03.000,0:00:04.000\n7\n", [(1, 2.5, "a b"), (3, 4, "7")]),
        ("a.sub", "{1}{1}25\n{25}{50}a|b\n", [(1, 2, "a b")]),
        ("a.smi", "<sami><SYNC Start=1000><P>a<br><i>b</i><SYNC Start=4500><P>&nbsp;</sami>", [(1, 4.5, "a b")]),
        ("a.ttml", TTML, [(1, 2, "Yes")]),
        (
            "twice.srt",
            srt("Help!", "Help!", "Go", "Go home"),
            [(0, 1, "Help!"), (1, 2, "Help!"), (2, 3, "Go"), (3, 4, "Go home")],
        ),
        ("growing.srt", srt("we", "we add", "we add the", "we add the salt"), [(0, 4, "we add the salt")]),
    ],
)
def test_a_file_gives_what_is_said_once_and_in_order(name, content, cues, write):
    assert read_file(write(name, content)) == cues
    assert read_file(write(name, content.replace("\n", "\r\n"), "utf-16")) == cues


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1252", "Où est la bibliothèque ? Elle est fermée à cette heure."),
        ("cp1251", "Добрый вечер, сегодня мы поговорим о погоде."),
        ("koi8-r", "Добрый вечер, сегодня мы поговорим о погоде."),
        ("iso8859-2", "Ta książka leży na stole, a mężczyzna śpi."),
        ("euc-jp", "今日は東京に行きます。駅で会いましょう。"),
        ("gbk", "今天我们来讨论一下这个问题的解决方法。"),
    ],
)
def test_an_old_encoding_is_read_with_a_note(encoding, words, write, caplog):
    assert read_file(write("a.srt", f"1\n00:00:01,000 --> 00:00:02,000\n{words}\n", encoding)) == [(1, 2, words)]
    assert "`subtitle_encoding`" in caplog.text


def test_a_given_encoding_replaces_the_guess_and_leaves_utf_alone(write):
    for encoding in ("mac-roman", "utf-8"):
        assert read_file(write("a.srt", srt("café"), encoding), encoding="mac-roman") == [(0, 1, "café")]


def test_a_stray_byte_costs_only_itself(write, caplog):
    cues = read_file(write("a.srt", srt("déjà près", "mer\0ci ? tous").encode().replace(b"?", b"\xe0")))
    assert [cue.text for cue in cues] == ["déjà près", "merci \ufffd tous"] and "are lost: 1" in caplog.text


@pytest.mark.parametrize(
    ("content", "line", "cues"),
    [
        (srt("a", "b", "c").replace("--> 00:00:02", "--> 00:00:0z"), 6, [(0, 1, "a"), (2, 3, "c")]),
        (SUBSTATION.replace("1,0:00:01.50", "1,soon"), 9, [(1.5, 2, "Yes, we can")]),
    ],
)
def test_a_bad_cue_costs_only_itself(content, line, cues, write, caplog):
    assert read_file(write("a.srt", content)) == cues
    assert f"a.srt, line {line}: the times" in caplog.text


@pytest.mark.parametrize(
    ("videos", "subtitles", "owner"),
    [
        (["GMT-09_Recording_1280x720.mp4", "GMT-09_Recording_avo_640x360.mp4"], "GMT-09_Recording.transcript.vtt", 0),
        (["Crossing - 1080p.mkv", "Crossing 2 - 1080p.mkv"], "Crossing.en.srt", 0),
        (["talk.mp4", "walk.mp4"], "talk_en.srt", 0),
        (["talk.mp4", "walk.mp4"], "Subs/walk/2_English.srt", 1),
        (["talk - 720p.mp4", "talk - 1080p.mp4"], "talk.srt", None),
        (["week 2.mp4"], "week 1.srt", None),
        (["week 2.mp4"], "week.srt", None),
        (["week one.mp4"], "week two.srt", None),
        (["the ferry.mp4"], "the harbour.en.srt", None),
        (["talk.mp4"], "transcripts/talk.vtt", None),
    ],
)
def test_a_file_goes_to_the_one_video_that_fits_or_is_named(videos, subtitles, owner, tmp_path):
    for name in (*videos, subtitles):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert files_by_video(tmp_path) == ({} if owner is None else {videos[owner]: [str(tmp_path / subtitles)]})
    assert list(unpaired(str(tmp_path), [*videos, subtitles])) == ([subtitles] if owner is None else [])


def test_a_document_is_named_only_beside_a_video_without_subtitles(write, tmp_path):
    names = ["a.mp4", "a.docx", "b.mp4", "b.srt", "b.txt", "notes.txt"]
    for name in names:
        write(name, "")
    assert list(unpaired(str(tmp_path), names)) == ["a.docx"]


@pytest.mark.parametrize(
    "content",
    [
        "<sami><SYNC Start=1000><P>Yes<SYNC Start=2000><P>&nbsp;\n<SYNC Start=3o00><P>No</sami>",
        TTML.replace("</div>", '<p begin="soon" end="4s">No</p></div>'),
    ],
)
def test_a_bad_time_in_sami_or_ttml_costs_only_its_cue(content, write, caplog):
    assert read_file(write("a.smi", content)) == [(1, 2, "Yes")] and "line 2: the times" in caplog.text


def test_a_folder_that_cannot_be_read_costs_only_itself(tmp_path, monkeypatch):
    def listdir(folder):
        if folder != tmp_path:
            raise PermissionError
        return ["Subs", "a.mp4", "a.srt"]

    monkeypatch.setattr("os.listdir", listdir)
    assert files_by_video(tmp_path) == {"a.mp4": [str(tmp_path / "a.srt")]}


def test_forced_tracks_are_known_by_their_names():
    assert all(map(is_forced, ["a.en.forced.srt", "a.Forced.en.srt", "stream 2, eng, forced"]))
    assert not any(map(is_forced, ["a.srt", "reinforced.srt", "A forced landing.srt", "stream 2, eng"]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (srt("a").replace("00:00:01,000", "00:0"), "line 2: the times .* Write them as"),
        (SUBSTATION.replace("0:00:01.50", "soon"), "line 8: the times"),
        (TTML[:-9], "holds no cues .* Convert it"),
        (b"\0\0\1\xba\x44", "pictures of text"),
        ("Just some notes.", "holds no cues"),
        ("<!DOCTYPE html><title>Not found</title>", "is a web page"),
        (bytes(range(256)) * 4, "holds no cues"),
        ("", "is empty"),
    ],
)
def test_a_broken_file_is_named(content, message, write):
    with pytest.raises(CaemError, match=f"broken.srt.*{message}"):
        read_file(write("broken.srt", content))


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.srt").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(CaemError, match=r"huge\.srt is larger than the limit"):
        read_file(tmp_path / "huge.srt")


def test_streams_inside_a_video_are_on_the_players_clock(write, tmp_path):
    plain = write_scenes(tmp_path / "plain.mkv", [("red", 1)], offset=1)
    inputs = [plain, write("a.ass", SUBSTATION.replace("0:00:00.00", "0:00:01.00")), write("a.srt", SUBRIP)]
    with av.open(str(tmp_path / "both.mkv"), "w") as output:
        opened = [av.open(str(path)) for path in inputs]
        streams = [output.add_stream_from_template(part.streams[0]) for part in opened]
        for part, stream in zip(opened, streams, strict=True):
            with part:
                for packet in part.demux():
                    if packet.size and packet.pts * packet.time_base < 8:
                        packet.stream = stream
                        output.mux(packet)
    tracks, problems = read_tracks(tmp_path / "both.mkv", [], 9)
    assert list(tracks) == ["stream 1", "stream 2"] and not problems
    styled, simple = tracks.values()
    assert styled == [(0.5, 1, "Yes, we can")]
    assert simple[1] == (4, 6.5, "Tom & Jerry live at number 42")
    assert read_tracks(plain, [], 9) == ({}, {}) and not has_sound(plain)


def test_the_nasa_clip_has_sound_and_two_streams_of_text(real_data):
    clip = real_data / "samples" / "nasa_speech.mp4"
    first, second = read_tracks(clip, [], 13)[0].values()
    assert has_sound(clip) and first == second and len(first) == 4
    assert first[2][:2] == (8.35, 12.47) and "Goddard" in first[2].text
