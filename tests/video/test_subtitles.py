import pytest

av = pytest.importorskip("av", reason="needs the video extra")

from made_up_videos import write_scenes  # noqa: E402

from caem_jax import CaemError  # noqa: E402
from caem_jax.video.subtitles import MAX_BYTES, embedded, has_sound, read_file  # noqa: E402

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
        ("gbk", "今天我们来讨论一下这个问题的解决方法。"),
    ],
)
def test_an_old_encoding_is_read_with_a_note(encoding, words, write, caplog):
    assert read_file(write("a.srt", f"1\n00:00:01,000 --> 00:00:02,000\n{words}\n", encoding)) == [(1, 2, words)]
    assert "save it as UTF-8" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SUBRIP.replace("00:00:09,000", "00:0"), "line 14: the times .* Write them as"),
        (SUBSTATION.replace("0:00:01.50", "soon"), "not valid SubStation"),
        ("Just some notes.", "holds no cues"),
        ("<!DOCTYPE html><title>Not found</title>", "is a web page"),
        (bytes(range(256)) * 4, "UTF-8"),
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
    styled, simple = embedded(tmp_path / "both.mkv")
    assert styled == [(0.5, 1, "Yes, we can")]
    assert simple[1] == (4, 6.5, "Tom & Jerry live at number 42")
    assert embedded(plain) == [] and not has_sound(plain)


def test_the_nasa_clip_has_sound_and_two_streams_of_text(real_data):
    clip = real_data / "samples" / "nasa_speech.mp4"
    first, second = embedded(clip)
    assert has_sound(clip) and first == second and len(first) == 4
    assert first[2][:2] == (8.35, 12.47) and "Goddard" in first[2].text
