"""Gathers a report's rows from run folders and files of predictions, under the names and in the order asked for."""

from collections.abc import Callable, Mapping, Sequence

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.evaluation.scoring import training_queries
from caem_jax.readers.annotations import Annotations
from caem_jax.report.foreign import FileMethod, Truth, read_splits
from caem_jax.report.methods import Method
from caem_jax.report.runs import Group, load_groups


def is_file(path: files.Path) -> bool:
    return path.exists() and not path.is_dir()


def holds(method: Method, path: files.Path) -> bool:
    if isinstance(method, FileMethod):
        return path in method.paths
    return isinstance(method, Group) and any(run.folder.path.is_relative_to(path) for run in method.runs)


def load_truth(
    groups: Sequence[Group],
    annotations: Sequence[files.Path],
    train: files.Path | None,
    read: Callable[[files.Path], Annotations],
) -> Truth:
    """The annotations that were given, or else those that the runs kept."""
    benchmarks = list(dict.fromkeys(group.benchmark for group in groups))
    if len(benchmarks) > 1:
        raise CaemError(f"The runs are on {' and '.join(benchmarks)}. Report files of predictions beside those of one.")
    if annotations:
        splits = read_splits(annotations, read)
        own_train = splits.pop("train", None)
        prior = training_queries(own_train) if own_train and not train else []
    elif groups:
        run = groups[0].runs[0]
        splits, prior = {split: run.truth(split) for split in run.kept_splits}, groups[0].queries("train")
    else:
        raise CaemError("Files of predictions need their true moments. Give --annotations, or a run on the same data.")
    if not (splits := {name: split for name, split in splits.items() if split.queries[0].windows}):
        raise CaemError("The annotations hold no labelled split but train. Give a test split as --annotations.")
    if train:
        prior = training_queries(read(train))
    if groups:
        return Truth(benchmarks[0], splits, prior, groups[0].is_made_up)
    return Truth((annotations[0] if annotations[0].is_dir() else annotations[0].parent).name, splits, prior)


def load_rows(
    named: Mapping[str, Sequence[files.Path]],
    others: Sequence[files.Path],
    truth_for: Callable[[list[Group]], Truth],
    reading: Mapping[str, str],
) -> tuple[list[Method], list[str]]:
    """The named rows in their order, then the other runs, then the other files; and warnings about them."""
    paths = list(dict.fromkeys([*(path for row in named.values() for path in row), *others]))
    folders = [path for path in paths if not is_file(path)]
    groups, warnings = load_groups(folders) if folders else ([], [])
    truth = truth_for(groups) if len(folders) < len(paths) else None
    rows: list[Method] = []
    for name, row in named.items():
        own = [group for group in groups if any(holds(group, path) for path in row)]
        if truth and row and all(map(is_file, row)):
            rows.append(FileMethod(name, truth, row, reading))
            continue
        if any(map(is_file, row)) or not own or len(own) > len({group.benchmark for group in own}):
            raise CaemError(
                f"The row {name!r} holds {len(own) + sum(map(is_file, row))} methods. "
                "Give it the finished runs of one method, or the files of one."
            )
        for group in own:
            if any(group is other for other in rows):
                raise CaemError(
                    f"The rows {group.label!r} and {name!r} hold seeds of one method. Join them in one row."
                )
            group.label = name
        rows += own
    rows += [group for group in groups if not any(group is row for row in rows)]
    unnamed = [path for path in paths if is_file(path) and not any(holds(row, path) for row in rows)]
    stems = [path.stem for path in unnamed]
    for path in unnamed:
        assert truth
        label = path.stem if stems.count(path.stem) == 1 else f"{path.parent.name}/{path.name}"
        rows.append(FileMethod(label, truth, [path], reading))
    return rows, warnings
