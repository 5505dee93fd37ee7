"""Every layout that needs no `fields`. The first that fits a file is taken, so the general ones come last."""

import collections
import json
import re
import urllib.parse

from caem_jax.readers.selection import FileLayout, Values

_LISTS = ("annotations", "moments", "segments", "events", "queries", "labels", "data", "items")
_ELAN_COLUMN = re.compile(r"(Begin Time|End Time|Duration) - |File( Path)?$")


def _most_agreed_first(values: Values) -> Values:
    if isinstance(values.get("windows"), list):
        votes = collections.Counter(map(json.dumps, values["windows"]))
        values["windows"] = [json.loads(window) for window, _ in votes.most_common()]
    return values


def _without_a_duration(values: Values) -> Values | None:
    """Copies of TACoS that give a duration have their times in seconds."""
    return values if values.get("duration") is None else None


def _uploaded_name(values: Values) -> Values:
    """Label Studio stores an upload under a folder and a random prefix of its own."""
    video = values.get("video")
    if isinstance(video, str):
        video = re.sub(r"^/data/(upload/\d+/([0-9a-f]{8}-)?|local-files/\?d=)", "", video)
        values["video"] = urllib.parse.unquote(video.partition("?")[0])
    return values


def _elan_row(values: Values) -> Values:
    """Each tier is a column under the user's own name for it, so a lone one holds the queries."""
    tiers = [cell for name, cell in values.pop("row").items() if not _ELAN_COLUMN.match(name)]
    if len(tiers) == 1:
        values.setdefault("query", tiers[0])
    if isinstance(values.get("video"), str):
        values["video"] = values["video"].removesuffix(".eaf")
    return values


def _nth_of_video(values: Values) -> Values | None:
    video, _, number = str(values.get("video")).rpartition("-")
    entries = values.get("predicted")
    entries = entries if isinstance(entries, list) else []
    named = any(isinstance(entry, dict) and entry.keys() & {"sentence", "query"} for entry in entries)
    if named or not video or not re.fullmatch(r"\d{1,6}", number):
        return None
    return values | {"video": video, "hint": int(number)}


def _key_in_three(values: Values) -> Values | None:
    parts = str(values.get("video")).split(">>>")
    return values | dict(zip(("video", "query", "hint"), parts, strict=True)) if len(parts) == 3 else None


def _only_an_answer(values: Values) -> Values | None:
    answer = values.get("predicted")
    spans = isinstance(answer, list) and all(isinstance(item, list | int | float | None) for item in answer)
    return values if spans or answer is None or isinstance(answer, str) else None


def _video_first(values: Values) -> Values | None:
    """Each of TVR's predictions begins with its video's number, which `video2idx` gives."""
    entries = values.get("predicted")
    if not isinstance(entries, list) or not all(isinstance(entry, list) and len(entry) > 2 for entry in entries):
        return None
    videos = {"videos": [entry[0] for entry in entries]} if values.get("numbers") else {}
    return values | videos | {"predicted": [entry[1:] for entry in entries]}


def _label_studio(kind: str) -> list[FileLayout]:
    regions = f"rows=[*].annotations[?@.was_cancelled != true].result[?@.value.{kind}].value"
    rest = f"video=data['video','video_url'],query={kind}[0],qid="
    return [
        FileLayout(
            "a Label Studio export",
            f"{regions}.ranges[*],{rest}",
            marks=("start", f"^{kind}"),
            unit="frames",
            offsets=(-1, 0),
            refine=_uploaded_name,
        ),
        FileLayout("a Label Studio export", f"{regions},{rest}", marks=("start", kind), refine=_uploaded_name),
    ]


def _elan(times: str, unit: str) -> FileLayout:
    begin = f"Begin Time - {times}"
    end = f"End Time - {times}"
    return FileLayout(
        "an ELAN table",
        f"start={begin},end={end},duration=,row=@",
        marks=(begin,),
        defaults="video=@file,query=default",
        unit=unit,
        refine=_elan_row,
    )


_CLIPS = "Its times count from the start of a clip, so {} is taken as the video, not {}. Features must be cut by clip."
_ELAN_TIMES = {"ss.msec": "", "hh:mm:ss.ms": "", "msec": "ms"}

ANNOTATIONS = [
    FileLayout("QVHighlights", "windows=relevant_windows", marks=("relevant_windows", "vid"), defaults="qid=@key"),
    FileLayout("TVR", "video=vid_name,query=desc,windows=ts,qid=desc_id", marks=("vid_name", "desc")),
    FileLayout(
        "DiDeMo",
        "windows=times,frames=num_segments",
        marks=("times", "num_segments"),
        unit="frames:0.2",
        offsets=(0, 1),
        refine=_most_agreed_first,
        note="Its times are 5-second chunks, and each annotator's moment counts as a true one.",
    ),
    FileLayout(
        "Ego4D-NLQ",
        "rows=videos[*].clips[*].annotations[*].language_queries[*],video=clip_uid,query=query,"
        "start=clip_start_sec,end=clip_end_sec,duration=^clip_end_sec,qid=annotation_uid+@index,split=",
        marks=("^clip_uid",),
        note=_CLIPS.format("clip_uid", "video_uid"),
    ),
    FileLayout(
        "Ego4D-NLQ, as CONE writes it",
        "video=clip_id",
        marks=("clip_id", "clip_video_start_end"),
        note=_CLIPS.format("clip_id", "video_id"),
    ),
    FileLayout("MAD", "video=movie,windows=ext_timestamps", marks=("ext_timestamps",), defaults="qid=@key"),
    FileLayout("EPIC-Kitchens", "query=narration,qid=narration_id", marks=("narration", "narration_id")),
    *(layout for kind in ("text", "timelinelabels", "labels") for layout in _label_studio(kind)),
    *(_elan(times, unit) for times, unit in _ELAN_TIMES.items()),
    *(
        FileLayout(
            "a VIA export", f"video=file_list,query=metadata[?@ != '_DEFAULT'],{times}", marks=("file_list", mark)
        )
        for mark, times in {
            "temporal_segment_start": "start=temporal_segment_start,end=temporal_segment_end",
            "temporal_coordinates": "windows=temporal_coordinates",
        }.items()
    ),
    FileLayout("subtitles", "video=@file,query=cue", marks=("cue", "start_ms")),
    FileLayout("CPL", "video=[0],duration=[1],windows=[2],query=[3]", marks=("[2][1]",)),
    *(
        layout
        for rows in ("database.*", "*")
        for layout in (
            FileLayout(
                "TACoS",
                f"rows={rows},video=@key,qid=",
                ("sentences", "fps", "num_frames"),
                unit="frames",
                refine=_without_a_duration,
            ),
            FileLayout("ActivityNet Captions", f"rows={rows},video=@key,qid=", marks=("sentences",)),
        )
    ),
    FileLayout("YouCook2", "rows=database.*.annotations[*],video=@key"),
    FileLayout("rows under their split", "rows=['train','val','validation','test'][*],split=@key"),
    FileLayout("one row", "rows=$"),
    *(FileLayout("a list in an object", f"rows={name}[*]") for name in _LISTS),
    *(FileLayout("a list for each video", f"rows=*.{name}[*]", defaults="video=@key") for name in _LISTS),
    FileLayout("rows under their id", "rows=*", marks=("@key",), defaults="qid=@key"),
    FileLayout("one entry for each video", "rows=*,video=@key,qid=", marks=("captions",)),
    FileLayout("one entry for each video", "rows=*,video=@key,qid=", marks=("queries",)),
    FileLayout("rows under their video", "rows=*[*]", marks=("@index",), defaults="video=@key"),
    FileLayout("rows", "rows=*"),
]

BY_NUMBER = FileLayout(
    "CBP and TGN", "rows=results.*,video=@key,predicted=@", marks=("[0].score",), refine=_nth_of_video
)
TVR = {
    task: FileLayout(
        "TVR",
        f"rows={task}[*],predicted=predictions,numbers=^video2idx",
        marks=("desc_id",) if task == "SVMR" else ("desc_id", "^video2idx.*"),
        refine=_video_first,
    )
    for task in ("SVMR", "VCMR", "VR")  # moments in the right video, moments in the corpus, and videos
}
SEARCH = FileLayout("the results of search", "rows=*", marks=("checksum", "score", "query"))
PREDICTIONS = [
    BY_NUMBER,
    SEARCH,
    FileLayout(
        "the Ego4D-NLQ challenge",
        "rows=results[*],video=clip_uid,qid=annotation_uid+query_idx,predicted=predicted_times",
        marks=("annotation_uid", "query_idx"),
    ),
    *TVR.values(),
    *(FileLayout("lmms-eval", f"rows={rows},video=@key,predicted=@", refine=_key_in_three) for rows in ("*", "[*].*")),
    FileLayout("ShufflingVideosForTSG", "rows=results.*[*],video=@key", marks=("@index",)),
    *(
        FileLayout("a list in an object", f"rows={name}[*]", defaults="qid=@key")
        for name in ("results", "predictions", "data")
    ),
    FileLayout("one row", "rows=$"),
    FileLayout("TimeChat", "rows=*", marks=("@key",), defaults="qid=@key"),
    FileLayout("rows under their video", "rows=*[*]", marks=("@index", "@key"), defaults="video=@key"),
    FileLayout("answers under their id", "rows=*,qid=@key,predicted=@", marks=("@key",), refine=_only_an_answer),
    FileLayout("rows", "rows=*"),
]

QUERIES = [
    FileLayout("one row", "rows=$"),
    FileLayout("rows", "rows=*"),
    FileLayout("sentences", "rows=*,query=@", ("@index",)),
]
DURATIONS = [
    FileLayout("one row", "rows=$"),
    FileLayout("one entry for each video", "rows=*,video=@key"),
    FileLayout("seconds under their video", "rows=*,video=@key,duration=@"),
    FileLayout("rows", "rows=*"),
]

# Names that tell a table's header from a title, beside the usual spellings.
COLUMNS = {mark for layout in ANNOTATIONS for mark in layout.marks}
