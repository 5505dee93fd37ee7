"""Writes the same moments in every layout. A moment is (video, start, end, sentence), and a video lasts 60 s."""

import csv
import io
import json

from helpers import json_lines

DURATION = 60


def table(header, rows, separator=","):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([*([header] if header else []), *rows])
    return text.getvalue()


def clock(seconds, mark="."):
    return f"00:{int(seconds) // 60:02}:{seconds % 60:06.3f}".replace(".", mark)


def by_video(moments):
    return {video: [m[1:] for m in moments if m[0] == video] for video in dict.fromkeys(m[0] for m in moments)}


def activitynet(moments, **extra):
    return {
        video: {"timestamps": [[a, b] for a, b, _ in own], "sentences": [q for _, _, q in own]} | extra
        for video, own in by_video(moments).items()
    }


def label_studio(moments, value):
    def task(video, own):
        skipped = {"was_cancelled": True, "result": [{"value": value(0, 5, "not this")}]}
        done = {"was_cancelled": False, "result": [{"value": value(*moment)} for moment in own]}
        return {"id": 9, "data": {"video_url": f"/data/upload/7/0a1b2c3d-{video}"}, "annotations": [skipped, done]}

    return json.dumps(
        [{"id": 1, "data": {"video_url": "x"}, "annotations": []}, *(task(*each) for each in by_video(moments).items())]
    )


def ego4d(moments):
    def clip(video, own):
        queries = [{"clip_start_sec": a, "clip_end_sec": b, "video_start_sec": a + 99, "query": q} for a, b, q in own]
        annotations = [{"annotation_uid": video, "language_queries": queries}]
        return {"clip_uid": video, "clip_start_sec": 0, "clip_end_sec": DURATION, "annotations": annotations}

    clips = [clip(*each) for each in by_video(moments).items()]
    return json.dumps({"description": "NLQ", "videos": [{"video_uid": "long", "clips": clips}]})


def lines(row):
    return lambda moments: json_lines(*(row(n, *moment) for n, moment in enumerate(moments)))


def keyed(row):
    return lambda moments: json.dumps({str(n): row(*moment) for n, moment in enumerate(moments)})


# These hold bare numbers, and so can be written in any unit.
IN_ANY_UNIT = {
    "table": lambda ms: table(["video", "start", "end", "query"], ms),
    "charades_sta": lambda ms: "".join(f"{v} {a:f} {b:f}##{q}\n" for v, a, b, q in ms),
    "activitynet": lambda ms: json.dumps(activitynet(ms)),
    "database": lambda ms: json.dumps({"database": activitynet(ms)}),
    "qvhighlights": lines(lambda n, v, a, b, q: {"qid": n, "vid": v, "query": q, "relevant_windows": [[a, b]]}),
    "tvr": lines(lambda n, v, a, b, q: {"desc_id": n, "vid_name": v, "desc": q, "ts": [a, b]}),
    "mad": keyed(lambda v, a, b, q: {"movie": v, "sentence": q, "timestamps": [0, 1], "ext_timestamps": [a, b]}),
    "keyed_by_query": keyed(lambda v, a, b, q: {"video_path": v, "description": q, "start_time": a, "end_time": b}),
    "youcook2": lambda ms: json.dumps(
        {
            "database": {
                v: {"annotations": [{"id": n, "segment": [a, b], "sentence": q} for n, (a, b, q) in enumerate(own)]}
                for v, own in by_video(ms).items()
            }
        }
    ),
    "coco": lambda ms: json.dumps(
        {
            "info": {"description": "x"},
            "data": [{"image_id": v, "caption": q, "timestamp": [a, b]} for v, a, b, q in ms],
        }
    ),
    "rows_under_their_video": lambda ms: json.dumps(
        {v: [{"start": a, "end": b, "text": q} for a, b, q in own] for v, own in by_video(ms).items()}
    ),
    "videos_with_lists": lambda ms: json.dumps(
        [
            {"id": v, "events": [{"id": 0, "span": [a, b], "label": q} for a, b, q in own]}
            for v, own in by_video(ms).items()
        ]
    ),
    "positional": lambda ms: json.dumps([[v, None, [a, b], q] for v, a, b, q in ms]),
    "cone": lines(
        lambda n, v, a, b, q: {
            "video_id": "long",
            "clip_id": v,
            "clip_video_start_end": [7, 67],
            "query": q,
            "timestamps": [a, b],
        }
    ),
    "pandas": lambda ms: table(["", "vid", "query", "windows"], [(0, v, q, [[a, b]]) for v, a, b, q in ms]),
    "via": lambda ms: (
        "# Exported using VGG Image Annotator\n# CSV_HEADER = "
        + table(
            ["metadata_id", "file_list", "flags", "temporal_coordinates", "spatial_coordinates", "metadata"],
            [("1_a", json.dumps([v]), 0, [a, b], [], json.dumps({"1": "_DEFAULT", "2": q})) for v, a, b, q in ms],
        )
    ),
    "label_studio_audio": lambda ms: label_studio(ms, lambda a, b, q: {"start": a, "end": b, "labels": [q]}),
}

# These fix their own unit. Each comes with the unit that must be given for it.
IN_THEIR_OWN_UNIT = {
    "tacos": (
        lambda ms: json.dumps(activitynet([(v, 30 * a, 30 * b, q) for v, a, b, q in ms], fps=30, num_frames=1800)),
        "",
    ),
    "ego4d": (ego4d, ""),
    "didemo": (
        lambda ms: json.dumps(
            [
                {"video": v, "description": q, "num_segments": 12, "times": [[a // 5, b // 5 - 1]] * 3}
                for v, a, b, q in ms
            ]
        ),
        "",
    ),
    "epic": (
        lambda ms: table(
            ["narration_id", "video_id", "start_timestamp", "stop_timestamp", "start_frame", "stop_frame", "narration"],
            [(n, v, clock(a), clock(b), 1, 2, q) for n, (v, a, b, q) in enumerate(ms)],
        ),
        "",
    ),
    "elan_ms": (
        lambda ms: table(
            ["Begin Time - msec", "End Time - msec", "Duration - msec", "default", "File"],
            [(1000 * a, 1000 * b, 1000 * (b - a), q, f"{v}.eaf") for v, a, b, q in ms],
            "\t",
        ),
        "",
    ),
    "elan_clock": (
        lambda ms: table(
            ["Begin Time - hh:mm:ss.ms", "End Time - hh:mm:ss.ms", "action", "File"],
            [(clock(a), clock(b), q, v) for v, a, b, q in ms],
            "\t",
        ),
        "",
    ),
    "label_studio_frames": (
        lambda ms: label_studio(
            ms, lambda a, b, q: {"ranges": [{"start": 24 * a + 1, "end": 24 * b}], "timelinelabels": [q]}
        ),
        "frames:24",
    ),
}


def elan_file(own):
    times = [time for a, b, _ in own for time in (a, b)]
    slots = "".join(f'<TIME_SLOT TIME_SLOT_ID="t{n}" TIME_VALUE="{1000 * time}"/>' for n, time in enumerate(times))
    notes = "".join(
        f'<ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="a{n}" '
        f'TIME_SLOT_REF1="t{2 * n}" TIME_SLOT_REF2="t{2 * n + 1}">'
        f"<ANNOTATION_VALUE>{q}</ANNOTATION_VALUE></ALIGNABLE_ANNOTATION></ANNOTATION>"
        for n, (_, _, q) in enumerate(own)
    )
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<ANNOTATION_DOCUMENT><TIME_ORDER>{slots}</TIME_ORDER><TIER>{notes}</TIER></ANNOTATION_DOCUMENT>'  # noqa: E501


# One file for each video, by the end of its name.
PER_VIDEO = {
    ".srt": lambda own: "".join(
        f"{n}\n{clock(a, ',')} --> {clock(b, ',')}\n<i>{q}</i>\n\n" for n, (a, b, q) in enumerate(own, 1)
    ),
    ".en.vtt": lambda own: (
        "WEBVTT\n\n"
        + "".join(
            f"cue-name\n{clock(a)[3:]} --> {clock(b)[3:]} align:start\n<v Ann>{q}\n\nNOTE checked\n\n"
            for a, b, q in own
        )
    ),
    ".eaf": elan_file,
}


def cbp(moments):
    ranked = {
        f"{v}-{n}": [{"timestamp": [a, b], "score": 0.9}, {"timestamp": [0, a], "score": 0.1}]
        for v, own in by_video(moments).items()
        for n, (a, b, _) in enumerate(own)
    }
    return json.dumps({"results": dict(reversed(ranked.items()))})


PREDICTIONS = {
    "moment_detr": lines(lambda n, v, a, b, q: {"vid": v, "query": q, "pred_relevant_windows": [[a, b, 1]]}),
    "shuffling": lambda ms: json.dumps(
        {
            "results": {
                v: [{"sentence": q, "timestamp": [a, b], "gt_timestamp": [0, 1]} for a, b, q in own]
                for v, own in by_video(ms).items()
            }
        }
    ),
    "cbp": cbp,
    "timechat": keyed(lambda v, a, b, q: {"vid": f"{v}.mp4", "query": q, "timestamp": [[a, b]]}),
    "lmms_eval": lambda ms: json.dumps([{f"{v}.mp4>>>{q}>>>[0, 1]": f"From {a:f} to {b:f}."} for v, a, b, q in ms]),
    "beside_the_truth": lambda ms: table(
        ["video", "query", "start", "end", "Start (predicted)", "End (predicted)"],
        [(v, q, 1, 2, a, b) for v, a, b, q in ms],
    ),
    "other_key": lines(
        lambda n, v, a, b, q: {"vid": v, "query": q, "span": [0, 1], "pred_score": 1, "pred_span": [a, b]}
    ),
    "objects": lines(lambda n, v, a, b, q: {"vid": v, "query": q, "predictions": [{"start": a, "end": b, "score": 1}]}),
    "ranked_table": lambda ms: table(
        ["video", "query", "rank", "start", "end"],
        [row for v, a, b, q in ms for row in ((v, q, 2, 0, a), (v, q, 1, a, b))],
    ),
    "under_their_id": keyed(lambda v, a, b, q: [[a, b, 0.5]]),
    "tvr": lambda ms: json.dumps(
        {
            "video2idx": {},
            "SVMR": [{"desc_id": n, "desc": q, "predictions": [[7, a, b, 1]]} for n, (_, a, b, q) in enumerate(ms)],
        }
    ),
    "response": lines(lambda n, v, a, b, q: {"id": n, "answer": "0 - 1", "response": f"[{a:f}, {b:f}]"}),
}
