"""Video durations for annotation files that have none."""

from collections.abc import Sequence

from caem_jax import files
from caem_jax.errors import CaemError, quoted
from caem_jax.readers import fields, layouts, table, text


def is_durations_file(path: files.Path) -> bool:
    """Charades' own CSV files, VSLNet's charades.json, EPIC-Kitchens' video_info, or a name with "duration"."""
    name = path.name.lower()
    known = name.startswith("charades_v1_") or name == "charades.json" or "duration" in name or "video_info" in name
    return known and name.endswith((".csv", ".tsv", ".json"))


def read_durations(paths: Sequence[files.Path]) -> dict[str, float]:
    """From tables with an id and a length or duration, or JSON of {video: seconds or {duration}}."""
    durations: dict[str, float] = {}
    for path in paths:
        content = text.read_text(path)
        if not text.looks_like_json(content):
            records = table.read_table(path, content, ("video", "duration"))
        elif len(values := text.json_values(path, content)) == 1 and isinstance(values[0][1], dict):
            records = []
            for video, entry in values[0][1].items():
                with layouts.at(path, place := f"video {quoted(video)}"):
                    record = fields.by_role(entry) if isinstance(entry, dict) else {"duration": entry}
                    records.append((place, record | {"video": video}))
        else:
            records = layouts.json_records(path, values)
        for place, record in records:
            with layouts.at(path, place):
                video = fields.identifier(record.get("video"), "video id")
                duration = layouts.optional_seconds(record.get("duration"))
            if duration is not None and abs(durations.setdefault(video, duration) - duration) > 0.5:
                raise CaemError(f"{path}, {place}: {video} has two durations. Keep the right one.")
    return durations
