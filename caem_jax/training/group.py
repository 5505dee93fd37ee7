"""The one jitted step of the loop: it builds its batch, trains one seed or several, and sums the metrics."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from caem_jax import devices
from caem_jax.inputs.feeds import Feed
from caem_jax.inputs.pipeline import TrainBatches
from caem_jax.inputs.resident import DeviceStore
from caem_jax.training.padding import dropout_as_if_alone
from caem_jax.training.step import Trainer, TrainState, batch_shardings
from caem_jax.training.tally import Tally

Progress = tuple[TrainState, Tally]


class SeedGroup:
    """With several seeds, every array of the state and the tally has a leading axis of seeds. One seed has none."""

    def __init__(self, trainer: Trainer, seeds: Sequence[TrainBatches], log_every: int) -> None:
        self.trainer, self.size = trainer, len(seeds)
        self._buckets, self._log_every = seeds[0].buckets, log_every
        blank = devices.with_shardings(Tally.from_record(trainer.metric_names, {}), trainer.placement.replicated)
        alone = (trainer.abstract_state, blank)
        self._own_shardings = shardings = jax.tree.map(lambda leaf: leaf.sharding, alone)
        step = self._step
        if self.size > 1:
            shardings, alone = devices.with_leading_axis(shardings), jax.eval_shape(_stacked, [alone] * self.size)
            step = self._mapped if trainer.model.backbone.vectorises_well else self._in_turn
        self.abstract: Progress = devices.with_shardings(alone, shardings)
        # The tally is not donated, since the loop reads it some steps later.
        self._jitted = jax.jit(step, out_shardings=shardings, donate_argnums=0)
        self._compiled: dict[Any, Any] = {}
        self._stack = jax.jit(_stacked, out_shardings=shardings)
        self._pick = jax.jit(_picked, out_shardings=self._own_shardings)

    def compiled(self, sent: Any, store: DeviceStore | None) -> Any:
        """The step for inputs of these shapes: one program for each padded length, whatever the seeds."""
        if (key := tuple(array.shape for array in jax.tree.leaves(sent))) not in self._compiled:
            self._compiled[key] = self._jitted.lower(*self.abstract, sent, store).compile()
            devices.release_free_memory()
        return self._compiled[key]

    def step(self, progress: Progress, sent: Any, store: DeviceStore | None) -> Progress:
        return self.compiled(sent, store)(*progress, sent, store)

    def stack(self, seeds: Sequence[Progress]) -> Progress:
        return seeds[0] if self.size == 1 else self._stack(list(seeds))

    def pick(self, progress: Progress, seed: int) -> Progress:
        if self.size == 1:
            return progress
        return self._pick(progress, devices.put(np.int32(seed), self.trainer.placement.replicated))

    def fetch(self, tally: Tally) -> list[Tally]:
        """Each seed's tally, on the host."""
        fetched = jax.device_get(tally)
        return [fetched] if self.size == 1 else [_picked(fetched, seed) for seed in range(self.size)]

    def trace(self, feed: Feed) -> Any:
        """The step for the longest queries, from shapes alone."""
        return self._jitted.trace(*self.abstract, feed.longest_input(), feed.abstract_store)

    def _step(self, state: TrainState, tally: Tally, sent: Any, store: DeviceStore | None) -> Progress:
        batch = sent if store is None else store.build(sent)
        batch = jax.lax.with_sharding_constraint(batch, batch_shardings(self.trainer.placement))
        run_model = functools.partial(self.trainer.loss_terms, state, state.params)
        with dropout_as_if_alone(run_model, batch, self._buckets) if self.size > 1 else contextlib.nullcontext():
            after, report = self.trainer.update(state, batch)
        was_logged = (state.step % self._log_every == 0) | (state.step == 1)
        return after, tally.add(self.trainer.metric_names, report, after.step, was_logged)

    def _mapped(self, state: TrainState, tally: Tally, sent: Any, store: DeviceStore | None) -> Progress:
        return jax.vmap(functools.partial(self._step, store=store))(state, tally, sent)

    def _in_turn(self, state: TrainState, tally: Tally, sent: Any, store: DeviceStore | None) -> Progress:
        """Unrolled, since in a loop a convolution's gradient is 25 times slower on a CPU."""
        return jax.lax.scan(lambda _, own: (None, self._step(*own, store)), None, (state, tally, sent), unroll=True)[1]


def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)


def _picked(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda array: array[index], tree)
