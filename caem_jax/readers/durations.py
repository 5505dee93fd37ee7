"""Video durations for annotation files that have none."""

from collections.abc import Sequence

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.readers import fields, known, layouts, text, times
from caem_jax.readers.units import Unit


def is_durations_file(path: files.Path) -> bool:
    """Charades' own CSV files, VSLNet's charades.json, EPIC-Kitchens' video_info, or a name with "duration"."""
    name = path.name.lower()
    known = name.startswith("charades_v1_") or name == "charades.json" or "duration" in name or "video_info" in name
    return known and name.endswith((".csv", ".tsv", ".json"))


def read_durations(paths: Sequence[files.Path], encoding: str = "") -> dict[str, float]:
    """From tables with an id and a length or duration, or JSON of {video: seconds or {duration}}."""
    durations: dict[str, float] = {}
    for path in paths:
        file = text.read_text(path, encoding)
        file.log_notes()
        found, records = layouts.read_plainly(file, ("video", "duration"), known.DURATIONS)
        clock = times.Clock(found, records, Unit(""), layouts.UNIT_FLAG)
        for record in records:
            with layouts.at(path, place := found.place(record.node)):
                video = fields.identifier(record.values.get("video"), "video id")
                duration = clock.duration(record)
            if duration is not None and abs(durations.setdefault(video, duration) - duration) > 0.5:
                raise CaemError(f"{path}, {place}: {video} has two durations. Keep the right one.")
    return durations
