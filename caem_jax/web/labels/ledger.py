"""Every change that can be made to the labels. It works in memory, and `labels.LabelFile` puts it on the disk."""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from caem_jax.readers.sheet import ROLES, Edit, Label, Row, Sheet, id_of
from caem_jax.web.labels.footage import Links, Videos
from caem_jax.web.labels.history import History, Kept, Step
from caem_jax.web.schemas import Conflict, NotFound

Key = tuple[Any, ...]
Wish = tuple[Row | None, Kept | None]  # a row, and what it is to become


class Ledger:
    """The labels with their footage and their history. It changes copies of what it is given."""

    def __init__(self, sheet: Sheet, history: History, links: Links, videos: Videos) -> None:
        self.sheet = sheet
        self.videos = videos
        self.left_behind: dict[str, str] = {}  # the new names that the file's encoding cannot hold, by the old
        self.history = History.model_construct(
            kept=list(history.kept), changes=list(history.changes), moves=list(history.moves)
        )
        self.links = links.model_copy(update={"labels": dict(links.labels)})
        self.links.adopt([*self._labels(), *(kept.label for kept in history.kept if not kept.footage)], videos)
        self.links.note_names(self._labels(), videos)

    def footage(self, item: Row | Kept) -> str | None:
        return (isinstance(item, Kept) and item.footage) or self.links.footage(item.label)

    def row(self, name: str) -> Row:
        if name not in self.sheet.rows:
            raise Conflict(
                f"This label is no longer in {self.sheet.path.name} as it was. It has since been changed or deleted, "
                "perhaps in another tab or program, so nothing was saved. Look at the labels again."
            )
        return self.sheet.rows[name]

    def removed(self) -> dict[str, Kept]:
        """What can be restored, by id, newest first: deleted rows, and saved ones that another program took out."""
        present = set(map(self._key, self.sheet.rows.values()))
        removed: dict[str, Kept] = {}
        seen: collections.Counter[Label] = collections.Counter()
        for kept in reversed(self.history.kept):
            if (kept.twin and kept.fate == "deleted") or self._key(kept) not in present:
                seen[kept.label] += 1
                removed[id_of(kept.label) + (f"-{seen[kept.label]}" if seen[kept.label] > 1 else "")] = kept
        return removed

    def add(self, footage: str, start: float, end: float, query: str) -> Row:
        """A label that the file has already is not added twice, and one that it once had gets its cells back."""
        new = Kept(Label("", start, end, query), footage)
        if equal := self._alike(list(self.sheet.rows.values()), new):
            return equal[0]
        earlier = self._alike(self.history.kept, new)
        return self._bring_back(earlier[-1] if earlier else new)

    def change(self, row: Row, values: Mapping[str, Any], footage: str | None = None, whole_video: bool = False) -> Row:
        """Gives a row other values or other footage. With `whole_video`, its video's other rows get it too."""
        own = self.footage(row)
        changed = Kept(row.label._replace(**values), footage or own)
        if (changed.label, changed.footage) == (row.label, own):
            return row
        wishes: list[Wish] = [(row, changed)]
        if whole_video and changed.footage != own:
            wishes += [(other, Kept(other.label, footage)) for other in self.others_of_its_video(row)]
        return self._do(wishes)[0]

    def others_of_its_video(self, row: Row) -> list[Row]:
        named = (other for other in self.sheet.rows.values() if other.label.video == row.label.video)
        return [other for other in named if other is not row and self.footage(other) == self.footage(row)]

    def delete(self, name: str) -> None:
        self._do([(self.row(name), None)])

    def restore(self, name: str) -> Row:
        removed = self.removed()
        # Equal labels are numbered anew after each change, so a number that was given out may have gone.
        if kept := removed.get(name) or removed.get(name.partition("-")[0]):
            return self._bring_back(kept)
        if name not in self.sheet.rows:
            raise NotFound("No removed label has this id. List the labels again.")
        return self.sheet.rows[name]

    def undo(self) -> bool:
        """Takes back the last change, and says whether it could. What this takes away can be restored."""
        rows = collections.defaultdict(list)
        for row in self.sheet.rows.values():
            rows[self._key(row)].append(row)
        wishes: list[Wish] = []
        displaced = []
        for before, after in self.history.changes.pop():
            if after and (equal := rows[self._key(after)]):
                row = _likeliest(equal, after)
                equal.remove(row)
                if before and before.label[1:] != after.label[1:]:
                    displaced.append(self._as_kept(row))
                if before and row.raw.hex() != after.raw:  # The old bytes would also undo another program's work.
                    before = Kept(before.label, self.footage(before))
                wishes.append((row, before))
            elif before and after:
                displaced.append(before)
            elif before and (gone := self._alike(list(self.removed().values()), before)):
                self.history.kept.remove(next((kept for kept in gone if kept.raw == before.raw), gone[0]))
                wishes.append((None, before))
        if wishes:
            self._do(wishes)
            self.history.changes.pop()
        for kept in displaced:
            self._keep_deleted(kept)
        return bool(wishes)

    def dismiss(self) -> None:
        lost = {id(kept) for kept in self.removed().values() if kept.fate == "saved"}
        self.history.kept = [
            dataclasses.replace(kept, fate="dismissed") if id(kept) in lost else kept for kept in self.history.kept
        ]
        self.history.moves = []

    def follow(self) -> bool:
        """Writes the new names of the videos that have moved, and says whether there were any."""
        before = self.sheet
        self._write([], follow=True)
        return self.sheet is not before

    def _labels(self) -> list[Label]:
        return [row.label for row in self.sheet.rows.values()]

    def _key(self, item: Row | Kept) -> Key:
        """What a label keeps when its video is renamed."""
        return (self.footage(item) or item.label.video, *item.label[1:])

    def _alike(self, items: Sequence[Any], wanted: Kept) -> list[Any]:
        key = self._key(wanted)
        return [item for item in items if item.label.query == wanted.label.query and self._key(item) == key]

    def _as_kept(self, row: Row) -> Kept:
        own = [self.sheet.columns[role] for role in ROLES]
        others = {name: cell for name, cell in self.sheet.cells(row).items() if name not in own}
        return Kept(row.label, self.footage(row), others, row.raw.hex(), self.sheet.form, row.place.line)

    def _bring_back(self, kept: Kept) -> Row:
        if kept.fate == "deleted":
            self.history.kept.remove(kept)
        return self._do([(None, dataclasses.replace(kept, line=0))])[0]

    def _keep_deleted(self, kept: Kept) -> None:
        deleted = [other for other in self.history.kept if other.fate == "deleted"]
        twin = bool(self._alike([*self.sheet.rows.values(), *deleted], kept))
        self.history.kept.append(dataclasses.replace(kept, fate="deleted", twin=twin))

    def _do(self, wishes: Sequence[Wish]) -> list[Row]:
        """Makes one change that can be undone, and returns the rows that it wrote."""
        earlier = [row and self._as_kept(row) for row, _ in wishes]
        rows = self._write(wishes)
        steps = [Step(before, row and self._as_kept(row)) for before, row in zip(earlier, rows, strict=True)]
        replaced = {self._key(kept) for step in steps for kept in step if kept}
        self.history.kept = [
            kept for kept in self.history.kept if kept.fate == "deleted" or self._key(kept) not in replaced
        ]
        for before, after in steps:
            if after:
                self.history.kept.append(after)
            elif before:
                self._keep_deleted(before)
        self.history.changes.append(steps)
        return [row for row in rows if row]

    def _write(self, wishes: Sequence[Wish], follow: bool = False) -> list[Row | None]:
        """Other rows change only in their video cell: so that no name stands for two videos, or to `follow`."""
        others = self._by_video({row.id for row, _ in wishes if row})
        labelled = {footage for _, footage in others} | {self.footage(kept) for _, kept in wishes if kept}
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
        for row, kept in wishes:
            if kept is None:
                edits.append((Edit(row), None))
            else:
                name = right(self._name_for(row, kept, spelling), self.footage(kept))
                edits.append((self._edit(row, kept, name, itertools.chain(*others.values())), self.footage(kept)))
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
        return written[: len(wishes)]

    def _by_video(self, without: Collection[str]) -> dict[tuple[str, str | None], list[Row]]:
        groups = collections.defaultdict(list)
        for row in self.sheet.rows.values():
            if row.id not in without:
                groups[row.label.video, self.links.footage(row.label)].append(row)
        return groups

    def _name_for(self, row: Row | None, kept: Kept, spelling: Mapping[str | None, str]) -> str:
        """A video's rows share one spelling, or training would take them for two videos and could part them."""
        footage = self.footage(kept)
        name = kept.label.video
        if row and self.footage(row) == footage:
            return row.label.video
        if not footage or self.links.names.get(name, [None])[0] == footage:
            return name
        if footage in spelling:
            return spelling[footage]
        is_outdated = footage in self.videos.by_id and not (kept.raw and self.videos.names(name, footage))
        return self.videos.new_name(name, footage) if is_outdated else name

    def _edit(self, row: Row | None, kept: Kept, name: str, others: Iterable[Row]) -> Edit:
        label = kept.label._replace(video=name)
        needed = self._needed_cells(row, kept, others)
        if kept.form == self.sheet.form:
            raw = self.sheet.written(label, needed, kept.label, bytes.fromhex(kept.raw))
        elif row:
            raw = self.sheet.written(label, needed, row.label, row.raw)
        else:
            raw = self.sheet.written(label, kept.cells | needed)
        return Edit(row, label, raw, kept.line)

    def _needed_cells(self, row: Row | None, kept: Kept, rows: Iterable[Row]) -> dict[str, str]:
        """Training needs a split in every row if any has one, and an id that no other query has."""
        split, qid = map(self.sheet.columns.get, ("split", "qid"))
        if not (split or qid):
            return {}
        footage = self.footage(kept)
        others = [(other, self.sheet.cells(other)) for other in rows]
        own = self.sheet.cells(row) if row and not kept.raw else kept.cells
        is_linked_anew = row and not kept.raw and self.footage(row) != footage
        needed = {}
        if split and (split not in own or is_linked_anew):
            same_video = (cells[split] for other, cells in others if cells[split] and self.footage(other) == footage)
            usual = "train" if not others or any(cells[split] for _, cells in others) else ""
            needed[split] = next(same_video, own.get(split, usual))
        if qid:
            owners = (other for other, cells in others if cells[qid] and cells[qid] == own.get(qid))
            ours = (footage or kept.label.video, kept.label.query)
            is_shared = any((self.footage(other) or other.label.video, other.label.query) != ours for other in owners)
            if qid not in own or is_shared:
                taken = [own.get(qid, ""), *(cells[qid] for _, cells in others)]
                needed[qid] = str(max(map(int, filter(str.isdecimal, taken)), default=0) + 1)
        return needed


def _likeliest(rows: Sequence[Row], kept: Kept) -> Row:
    """Which of several equal labels it is."""
    return max(rows, key=lambda row: (row.raw.hex() == kept.raw, row.place.line == kept.line))
