"""A folder of runs that differ only in their seed, and the rule that it never holds a run of its own too."""

import collections
from collections.abc import Sequence

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.storage.outputs import RUN, Kind, has_keys

FORMAT_VERSION = 1
SEEDS = Kind("a folder of seeds", lambda folder: has_keys(folder / "seeds.json"), ("seeds.json",))


def seed_folder(parent: files.PathLike, seed: int) -> files.Path:
    return files.absolute(parent) / f"seed_{seed}"


class SeedsFolder:
    def __init__(self, path: files.PathLike) -> None:
        self.path = files.absolute(path)
        self._marker = self.path / "seeds.json"

    def run_folders(self, seeds: Sequence[int]) -> dict[int, files.PathLike]:
        if not seeds:
            raise CaemError("No seed was given. Give one or more, as in --seeds=0,1,2.")
        if repeated := [seed for seed, count in collections.Counter(seeds).items() if count > 1]:
            raise CaemError(
                f"--seeds has {repeated[0]} more than once, and each seed has one run folder. Remove the repeat."
            )
        if self.path.exists() and not self.path.is_dir():
            raise CaemError(f"{self.path} is a file. Give a folder as --workdir.")
        if SEEDS.wrote(self.path.parent) and self.path.name.startswith("seed_"):
            raise CaemError(f"{self.path} is one seed's run. With --seeds, give {self.path.parent} as --workdir.")
        if RUN.wrote(self.path):
            raise CaemError(
                f"{self.path} holds a single run, and --seeds needs a folder for seed_{seeds[0]} and the others. "
                "Choose a new --workdir, or leave out --seeds to resume that run."
            )
        return {seed: seed_folder(self.path, seed) for seed in seeds}

    def mark(self) -> None:
        files.write_json(self._marker, {"format_version": FORMAT_VERSION})

    def refuse_a_single_run(self) -> None:
        if SEEDS.wrote(self.path):
            found = sorted(int(number) for entry in self.path.glob("seed_*") if (number := entry.name[5:]).isdecimal())
            raise CaemError(
                f"{self.path} holds the runs of several seeds. "
                f"Add --seeds={','.join(map(str, found or [0]))} to resume them, or choose a new --workdir."
            )
