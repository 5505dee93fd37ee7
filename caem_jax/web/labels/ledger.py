"""Every change that can be made to the labels. It works in memory, and `LabelFile` puts it on the disk."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epy

from caem_jax.readers.sheet import ROLES, Edit, Label, Sheet, SheetRow, id_of, ids_of
from caem_jax.web.labels.footage import FootageLinks, VideoSnapshot
from caem_jax.web.labels.history import History, LabelRecord, UndoStep
from caem_jax.web.schemas import Conflict, NotFound

Key = tuple[Any, ...]
RowChange = tuple[SheetRow | None, LabelRecord | None]  # a row, and what it is to become


class Ledger:
    """The labels with their footage and their history. It changes copies of what it is given."""

    def __init__(self, sheet: Sheet, history: History, links: FootageLinks, videos: VideoSnapshot) -> None:
        self.sheet = sheet
        self.videos = videos
        self.left_behind: dict[str, str] = {}  # the new names that the file's encoding cannot hold, by the old
        self.history = History.model_construct(
            kept=list(history.kept), changes=list(history.changes), moves=list(history.moves)
        )
        self.links = links.model_copy(update={"labels": dict(links.labels)})
        self.links.adopt([*self._labels(), *(record.label for record in history.kept if not record.footage)], videos)
        self.links.note_names(self._labels(), videos)

    def footage(self, item: SheetRow | LabelRecord) -> str | None:
        return (isinstance(item, LabelRecord) and item.footage) or self.links.footage(item.label)

    def row(self, name: str) -> SheetRow:
        if name not in self.sheet.rows:
            raise Conflict(
                f"This label is no longer in {self.sheet.path.name} as it was. It has since been changed or deleted, "
                "perhaps in another tab or program, so nothing was saved. Look at the labels again."
            )
        return self.sheet.rows[name]

    def removed(self) -> dict[str, LabelRecord]:
        """What can be restored, by id, newest first: deleted rows, and saved ones that another program took out."""
        present = set(map(self._key, self.sheet.rows.values()))
        kept = reversed(self.history.kept)
        gone = [each for each in kept if (each.twin and each.fate == "deleted") or self._key(each) not in present]
        return dict(zip(ids_of(record.label for record in gone), gone, strict=True))

    def add(self, footage: str, start: float, end: float, query: str) -> SheetRow:
        """A label that the file has already is not added twice, and one that it once had gets its cells back."""
        new = LabelRecord(Label("", start, end, query), footage)
        if equal := self._alike(list(self.sheet.rows.values()), new):
            return equal[0]
        earlier = self._alike(self.history.kept, new)
        return self._bring_back(earlier[-1] if earlier else new)

    def change(
        self, row: SheetRow, values: Mapping[str, Any], footage: str | None = None, whole_video: bool = False
    ) -> SheetRow:
        """Gives a row other values or other footage. With `whole_video`, its video's other rows get it too."""
        own = self.footage(row)
        changed = LabelRecord(row.label._replace(**values), footage or own)
        if (changed.label, changed.footage) == (row.label, own):
            return row
        row_changes: list[RowChange] = [(row, changed)]
        if whole_video and changed.footage != own:
            row_changes += [(other, LabelRecord(other.label, footage)) for other in self.others_of_its_video(row)]
        return self._do(row_changes)[0]

    def others_of_its_video(self, row: SheetRow) -> list[SheetRow]:
        named = (other for other in self.sheet.rows.values() if other.label.video == row.label.video)
        return [other for other in named if other is not row and self.footage(other) == self.footage(row)]

    def delete(self, name: str) -> None:
        self._do([(self.row(name), None)])

    def restore(self, name: str) -> SheetRow:
        removed = self.removed()
        # Equal labels are numbered anew after each change, so a number that was given out may have gone.
        if record := removed.get(name) or removed.get(name.partition("-")[0]):
            return self._bring_back(record)
        if name not in self.sheet.rows:
            raise NotFound("No removed label has this id. List the labels again.")
        return self.sheet.rows[name]

    def undo(self) -> bool:
        """Takes back the last change, and says whether it could. What this takes away can be restored."""
        rows = epy.groupby(self.sheet.rows.values(), key=self._key)
        row_changes: list[RowChange] = []
        displaced = []
        for before, after in self.history.changes.pop():
            if after and (equal := rows.get(self._key(after))):
                row = _likeliest(equal, after)
                equal.remove(row)
                if before and before.label[1:] != after.label[1:]:
                    displaced.append(self._as_kept(row))
                if before and row.raw.hex() != after.raw:  # The old bytes would also undo another program's work.
                    before = LabelRecord(before.label, self.footage(before))
                row_changes.append((row, before))
            elif before and after:
                displaced.append(before)
            elif before and (gone := self._alike(list(self.removed().values()), before)):
                self.history.kept.remove(next((record for record in gone if record.raw == before.raw), gone[0]))
                row_changes.append((None, before))
        if row_changes:
            self._do(row_changes)
            self.history.changes.pop()
        for record in displaced:
            self._keep_deleted(record)
        return bool(row_changes)

    def dismiss(self) -> None:
        lost = {id(record) for record in self.removed().values() if record.fate == "saved"}
        self.history.kept = [
            dataclasses.replace(record, fate="dismissed") if id(record) in lost else record
            for record in self.history.kept
        ]
        self.history.moves = []

    def follow(self) -> bool:
        """Writes the new names of the videos that have moved, and says whether there were any."""
        before = self.sheet
        self._write([], follow=True)
        return self.sheet is not before

    def _labels(self) -> list[Label]:
        return [row.label for row in self.sheet.rows.values()]

    def _key(self, item: SheetRow | LabelRecord) -> Key:
        """What a label keeps when its video is renamed."""
        return (self.footage(item) or item.label.video, *item.label[1:])

    def _alike(self, items: Sequence[Any], wanted: LabelRecord) -> list[Any]:
        key = self._key(wanted)
        return [item for item in items if item.label.query == wanted.label.query and self._key(item) == key]

    def _as_kept(self, row: SheetRow) -> LabelRecord:
        own = [self.sheet.columns[role] for role in ROLES]
        others = {name: cell for name, cell in self.sheet.cells(row).items() if name not in own}
        return LabelRecord(row.label, self.footage(row), others, row.raw.hex(), self.sheet.form, row.place.line)

    def _bring_back(self, record: LabelRecord) -> SheetRow:
        if record.fate == "deleted":
            self.history.kept.remove(record)
        return self._do([(None, dataclasses.replace(record, line=0))])[0]

    def _keep_deleted(self, record: LabelRecord) -> None:
        deleted = [other for other in self.history.kept if other.fate == "deleted"]
        twin = bool(self._alike([*self.sheet.rows.values(), *deleted], record))
        self.history.kept.append(dataclasses.replace(record, fate="deleted", twin=twin))

    def _do(self, row_changes: Sequence[RowChange]) -> list[SheetRow]:
        """Makes one change that can be undone, and returns the rows that it wrote."""
        earlier = [row and self._as_kept(row) for row, _ in row_changes]
        rows = self._write(row_changes)
        steps = [UndoStep(before, row and self._as_kept(row)) for before, row in zip(earlier, rows, strict=True)]
        replaced = {self._key(record) for step in steps for record in step if record}
        self.history.kept = [
            record for record in self.history.kept if record.fate == "deleted" or self._key(record) not in replaced
        ]
        for before, after in steps:
            if after:
                self.history.kept.append(after)
            elif before:
                self._keep_deleted(before)
        self.history.changes.append(steps)
        return [row for row in rows if row]

    def _write(self, row_changes: Sequence[RowChange], follow: bool = False) -> list[SheetRow | None]:
        """Other rows change only in their video cell: so that no name stands for two videos, or to `follow`."""
        changed = {row.id for row, _ in row_changes if row}
        unchanged = [row for row in self.sheet.rows.values() if row.id not in changed]
        others = epy.groupby(unchanged, key=lambda row: (row.label.video, self.footage(row)))
        labelled = {footage for _, footage in others} | {self.footage(record) for _, record in row_changes if record}
        spelling = {footage: name for name, footage in reversed(others)}

        def right(name: str, footage: str | None) -> str:
            if footage and self.videos.is_in_the_way(name, footage, labelled):
                return self.videos.new_name(name, footage)
            if footage and follow and self.links.has_moved(name, footage, self.videos):
                new_name = self.videos.new_name(name, footage)
                if self.sheet.can_hold(new_name):
                    return new_name
                self.left_behind[name] = new_name
            return name

        edits: list[tuple[Edit, str | None]] = []
        for row, record in row_changes:
            if record is None:
                edits.append((Edit(row), None))
            else:
                name = right(self._name_for(row, record, spelling), self.footage(record))
                edits.append((self._edit(row, record, name, unchanged), self.footage(record)))
        for (old, footage), rows in others.items():
            name = right(old, footage)
            if name != old:
                self.history.moves.append((old, name, len(rows)))
                for row in rows:
                    label = row.label._replace(video=name)
                    edits.append((Edit(row, label, self.sheet.written(label, {}, row.label, row.raw)), footage))
        if not edits:
            return []
        self.sheet, written = self.sheet.edited([edit for edit, _ in edits])
        for row, (_, footage) in zip(written, edits, strict=True):
            if row and footage:
                self.links.labels[id_of(row.label)] = footage
        self.links.note_names(self._labels(), self.videos)
        return written[: len(row_changes)]

    def _name_for(self, row: SheetRow | None, record: LabelRecord, spelling: Mapping[str | None, str]) -> str:
        """A video's rows share one spelling, or training would take them for two videos and could part them."""
        footage = self.footage(record)
        name = record.label.video
        if row and self.footage(row) == footage:
            return row.label.video
        if not footage or self.links.names.get(name, [None])[0] == footage:
            return name
        if footage in spelling:
            return spelling[footage]
        is_outdated = footage in self.videos.by_id and not (record.raw and self.videos.names(name, footage))
        return self.videos.new_name(name, footage) if is_outdated else name

    def _edit(self, row: SheetRow | None, record: LabelRecord, name: str, others: Iterable[SheetRow]) -> Edit:
        label = record.label._replace(video=name)
        needed = self._needed_cells(row, record, others)
        if record.form == self.sheet.form:
            raw = self.sheet.written(label, needed, record.label, bytes.fromhex(record.raw))
        elif row:
            raw = self.sheet.written(label, needed, row.label, row.raw)
        else:
            raw = self.sheet.written(label, record.cells | needed)
        return Edit(row, label, raw, record.line)

    def _needed_cells(self, row: SheetRow | None, record: LabelRecord, rows: Iterable[SheetRow]) -> dict[str, str]:
        """Training needs a split in every row if any has one, and an id that no other query has."""
        split, qid = map(self.sheet.columns.get, ("split", "qid"))
        if not (split or qid):
            return {}
        footage = self.footage(record)
        others = [(other, self.sheet.cells(other)) for other in rows]
        own = self.sheet.cells(row) if row and not record.raw else record.cells
        is_linked_anew = row and not record.raw and self.footage(row) != footage
        needed = {}
        if split and (split not in own or is_linked_anew):
            same_video = (cells[split] for other, cells in others if cells[split] and self.footage(other) == footage)
            usual = "train" if not others or any(cells[split] for _, cells in others) else ""
            needed[split] = next(same_video, own.get(split, usual))
        if qid:
            owners = (other for other, cells in others if cells[qid] and cells[qid] == own.get(qid))
            ours = (footage or record.label.video, record.label.query)
            is_shared = any((self.footage(other) or other.label.video, other.label.query) != ours for other in owners)
            if qid not in own or is_shared:
                taken = [own.get(qid, ""), *(cells[qid] for _, cells in others)]
                needed[qid] = str(max(map(int, filter(str.isdecimal, taken)), default=0) + 1)
        return needed


def _likeliest(rows: Sequence[SheetRow], record: LabelRecord) -> SheetRow:
    """Which of several equal labels it is."""
    return max(rows, key=lambda row: (row.raw.hex() == record.raw, row.place.line == record.line))
