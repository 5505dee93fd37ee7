"""The one jitted step: it builds its batch, trains one seed or several, and sums the metrics."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from jax import Array
from jaxtyping import Float, Int, UInt32

from caem_jax import devices
from caem_jax.backbones.build import Objective, Params, build_model, init_params
from caem_jax.backbones.counterfactual import BRANCH_NAMES
from caem_jax.backbones.losses import REPORTED
from caem_jax.batch import Batch, Sizes
from caem_jax.config.settings import Settings, TrainSettings
from caem_jax.data.batches import TrainBatches
from caem_jax.data.feeds import DeviceStore, Feed
from caem_jax.devices import Placement, describe_precision, matmul_precision, with_shardings
from caem_jax.paper.losses import weighted_sum
from caem_jax.training.compiling import compile_soon
from caem_jax.training.fine_tuning import frozen_mask
from caem_jax.training.logs import Tally
from caem_jax.training.solo_dropout import dropout_as_if_alone


def learning_rate(train: TrainSettings, steps_per_epoch: int) -> optax.Schedule:
    peak = train.learning_rate
    total = train.epochs * steps_per_epoch
    warmup = min(round(train.warmup_epochs * steps_per_epoch), total // 2)
    after = {
        "constant": optax.constant_schedule(peak),
        "cosine": optax.cosine_decay_schedule(peak, total - warmup),
        "linear": optax.linear_schedule(peak, 0.0, total - warmup),
    }[train.schedule]
    if not warmup:
        return after
    return optax.join_schedules([optax.linear_schedule(peak / warmup, peak, warmup), after], [warmup])


def build_optimizer(settings: TrainSettings, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Checkpoints depend on the shape of this chain."""
    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity(),
        optax.adamw(schedule, weight_decay=settings.weight_decay),
    )


class TrainState(NamedTuple):
    """All that a step reads and replaces, and that a checkpoint restores."""

    step: Int[Array, ""]
    key: UInt32[Array, " 2"]  # In the state, so that every seed shares one compiled step.
    params: Params
    optimizer: Any
    average: Params | None

    @property
    def weights(self) -> Params:
        """What is evaluated and kept."""
        return self.params if self.average is None else self.average


Progress = tuple[TrainState, Tally]


def placement_of(settings: Settings, devices: Any = None, platform: str | None = None) -> Placement:
    return Placement(settings.batches.batch_size, settings.train.shard_weights, devices, platform)


class Trainer:
    """A model with its optimiser, and their pure functions compiled for a placement."""

    def __init__(self, settings: Settings, sizes: Sizes, steps_per_epoch: int, placement: Placement) -> None:
        self.model = build_model(settings.model, sizes, placement.platform)
        self.placement = placement
        self._settings = settings
        self._sizes = sizes
        self._schedule = learning_rate(settings.train, steps_per_epoch)
        self._optimizer = build_optimizer(settings.train, self._schedule)
        self._average_steps = settings.train.average_epochs * steps_per_epoch
        shapes = jax.eval_shape(self._init, 0)
        self._frozen = frozen_mask(settings.train, shapes.params, self.model.backbone.fitted_weights)
        shardings = placement.for_weights(shapes)
        self.abstract_state: TrainState = with_shardings(shapes, shardings)
        self.parameter_count = sum(leaf.size for leaf in jax.tree.leaves(shapes.params))
        self.init = jax.jit(self._init, out_shardings=shardings)
        self.copy = jax.jit(functools.partial(jax.tree.map, jnp.copy), out_shardings=shardings.params)
        self.gather = jax.jit(lambda params: params, out_shardings=placement.replicated)

    @functools.cached_property
    def _objective(self) -> Objective:
        """Made late, since exporting a checkpoint must not need the user's losses."""
        return Objective(self._settings.model, self.model)

    @functools.cached_property
    def metric_names(self) -> list[str]:
        """A step reports some of these."""
        terms = self._objective.weights
        return sorted([*terms, *(f"{term}/{branch}" for term in terms for branch in BRANCH_NAMES), *REPORTED])

    def with_weights(self, state: TrainState, weights: Mapping[str, Any]) -> TrainState:
        """A new state, with these of its weights replaced."""
        flat = traverse_util.flatten_dict(state.params, sep="/")
        for name, array in weights.items():
            flat[name] = jax.make_array_from_callback(array.shape, flat[name].sharding, array.__getitem__)
        params = self.copy(traverse_util.unflatten_dict(flat, sep="/"))
        return state._replace(params=params, average=None if state.average is None else self.copy(params))

    def _init(self, seed: Any) -> TrainState:
        for_weights, for_dropout = (jax.random.fold_in(jax.random.key(seed), use) for use in range(2))
        params = init_params(self.model, self._sizes, for_weights)
        average = params if self._average_steps else None
        return TrainState(jnp.int32(0), jax.random.key_data(for_dropout), params, self._optimizer.init(params), average)

    @functools.cached_property
    def precision(self) -> dict[str, Any]:
        return describe_precision(self.model.dtype, self.model.backbone.precision)

    def loss(self, state: TrainState, params: Params, batch: Batch) -> tuple[Array, dict[str, Array]]:
        """The loss, its terms and each branch's share of them, with the dropout of the state's step."""
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
        terms = self._objective.terms(params, batch, key)
        loss, report = weighted_sum(terms, self._objective.weights)
        for name in [name for name in report if terms[name].shape == (len(BRANCH_NAMES),)]:
            report |= {f"{name}/{branch}": own for branch, own in zip(BRANCH_NAMES, terms[name], strict=True)}
        return loss, report

    def _unless_frozen(self, old: Params, new: Params) -> Params:
        return jax.tree.map(lambda frozen, before, after: before if frozen else after, self._frozen, old, new)

    def update(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Float[Array, ""]]]:
        """One step and its metrics, as a pure function."""

        def objective(params: Params) -> tuple[Array, dict[str, Array]]:
            params = jax.tree.map(lambda frozen, x: jax.lax.stop_gradient(x) if frozen else x, self._frozen, params)
            return self.loss(state, params, batch)

        # Sharded weights are gathered once, so that activations stay split by example.
        whole = jax.lax.with_sharding_constraint(state.params, self.placement.replicated)
        with matmul_precision(self.model.backbone.precision):
            (loss, terms), gradients = jax.value_and_grad(objective, has_aux=True)(whole)
        with jax.named_scope("optimizer"):
            updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.params)
            params = self._unless_frozen(state.params, optax.apply_updates(state.params, updates))
        average = state.average
        if average is not None:
            # A plain mean at first, so that the initial weights are soon forgotten.
            share = 1 / jnp.clip(state.step + 1, 1, max(self._average_steps, 1))
            average = self._unless_frozen(average, optax.incremental_update(params, average, share))
        report = {
            "loss": loss,
            "gradient_norm": optax.tree.norm(gradients),
            "learning_rate": self._schedule(state.step),
        }
        return TrainState(state.step + 1, state.key, params, optimizer, average), terms | report  # type: ignore[arg-type]


class SeedGroup:
    """The compiled step of the seeds that train together, for each of the padded `lengths` that their batches have.

    With several seeds, every array of the state and the tally has a leading axis of seeds. One seed has none.
    """

    def __init__(
        self, trainer: Trainer, seeds: Sequence[TrainBatches], log_every: int, lengths: Sequence[int] = ()
    ) -> None:
        self.trainer = trainer
        self.size = len(seeds)
        self._buckets = seeds[0].buckets
        self._lengths = lengths or self._buckets[-1:]
        self._log_every = log_every
        blank = devices.with_shardings(Tally.from_record(trainer.metric_names, {}), trainer.placement.replicated)
        alone = (trainer.abstract_state, blank)
        own_shardings = shardings = jax.tree.map(lambda leaf: leaf.sharding, alone)
        step = self._step
        if self.size > 1:
            shardings = devices.with_leading_axis(shardings)
            alone = jax.eval_shape(_stacked, [alone] * self.size)
            step = self._mapped if trainer.model.backbone.vectorises_well else self._in_turn
        self.abstract: Progress = devices.with_shardings(alone, shardings)
        # The tally is not donated, since the loop reads it some steps later.
        self._jitted = jax.jit(step, out_shardings=shardings, donate_argnums=0)
        self._compiled: dict[Any, Future] = {}
        self._stack = jax.jit(_stacked, out_shardings=shardings)
        self._pick = jax.jit(_picked, out_shardings=own_shardings)

    def _compiling(self, step_input: Any, store: DeviceStore | None) -> Future:
        key = tuple(array.shape for array in jax.tree.leaves(step_input))
        if key not in self._compiled:
            self._compiled[key] = compile_soon(self._jitted.lower(*self.abstract, step_input, store))
        return self._compiled[key]

    def compiled(self, step_input: Any, store: DeviceStore | None) -> Any:
        """The step for inputs of these shapes: one program for each padded length, whatever the seeds."""
        return self._compiling(step_input, store).result()

    def compile_ahead(self, feed: Feed) -> list[Future]:
        """Begins to compile the step for each of its lengths, the longest first."""
        return [self._compiling(feed.abstract_input(size), feed.abstract_store) for size in reversed(self._lengths)]

    def step(self, progress: Progress, step_input: Any, store: DeviceStore | None) -> Progress:
        return self.compiled(step_input, store)(*progress, step_input, store)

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
        return self._jitted.trace(*self.abstract, feed.abstract_input(self._buckets[-1]), feed.abstract_store)

    def _step(self, state: TrainState, tally: Tally, step_input: Any, store: DeviceStore | None) -> Progress:
        batch = step_input if store is None else store.build(step_input)
        batch = jax.lax.with_sharding_constraint(batch, self.trainer.placement.batch)
        run_model = functools.partial(self.trainer.loss, state, state.params)
        with dropout_as_if_alone(run_model, batch, self._buckets) if self.size > 1 else contextlib.nullcontext():
            after, report = self.trainer.update(state, batch)
        was_logged = (state.step % self._log_every == 0) | (state.step == 1)
        return after, tally.add(self.trainer.metric_names, report, after.step, was_logged)

    def _mapped(self, state: TrainState, tally: Tally, step_input: Any, store: DeviceStore | None) -> Progress:
        return jax.vmap(functools.partial(self._step, store=store))(state, tally, step_input)

    def _in_turn(self, state: TrainState, tally: Tally, step_input: Any, store: DeviceStore | None) -> Progress:
        """Unrolled, since in a loop a convolution's gradient is 25 times slower on a CPU."""
        return jax.lax.scan(
            lambda _, own: (None, self._step(*own, store)), None, (state, tally, step_input), unroll=True
        )[1]


def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)


def _picked(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda array: array[index], tree)
