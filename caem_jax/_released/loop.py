"""The loop of one seed, with batches from the host."""

from collections.abc import Callable

from ml_collections import ConfigDict

from caem_jax.inputs.feeds import HostFeed
from caem_jax.inputs.pipeline import TrainBatches
from caem_jax.models.build import Params
from caem_jax.storage.run_folder import RunFolder
from caem_jax.training.group import SeedGroup
from caem_jax.training.loop import fit
from caem_jax.training.seed_run import Best, SeedRun
from caem_jax.training.step import Trainer


class Loop:
    def __init__(
        self,
        config: ConfigDict,
        trainer: Trainer,
        batches: TrainBatches,
        validate: Callable[[Params], dict[str, float]],
        run: RunFolder,
    ) -> None:
        self._group = SeedGroup(trainer, [batches], config.train.log_every)
        self._feed = HostFeed([batches], trainer.placement, config.data.threads)
        self._seed = SeedRun(config, run, trainer, batches.steps_per_epoch, validate)

    def fit(self) -> Best:
        fit(self._group, self._feed, [self._seed])
        if self._seed.failure:
            raise self._seed.failure
        return self._seed.best
