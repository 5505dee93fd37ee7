"""The training state, the optimiser and the one jitted step."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float, Int, UInt32
from ml_collections import ConfigDict

from caem_jax.batch import Batch
from caem_jax.models.build import Params, build_model, init_params
from caem_jax.models.counterfactual import total_loss
from caem_jax.storage.model_folder import Sizes
from caem_jax.training import traces
from caem_jax.training.devices import Placement, with_shardings


class TrainState(NamedTuple):
    step: Int[Array, ""]
    key: UInt32[Array, " 2"]  # In the state, so that every seed shares one compiled step.
    params: Params
    optimizer: Any
    average: Params | None

    @property
    def weights(self) -> Params:
        """What is evaluated and kept."""
        return self.params if self.average is None else self.average


def learning_rate(train: ConfigDict, steps_per_epoch: int) -> optax.Schedule:
    peak, total = train.learning_rate, train.epochs * steps_per_epoch
    warmup = min(round(train.warmup_epochs * steps_per_epoch), total // 2)
    after = {
        "constant": optax.constant_schedule(peak),
        "cosine": optax.cosine_decay_schedule(peak, total - warmup),
        "linear": optax.linear_schedule(peak, 0.0, total - warmup),
    }[train.schedule]
    if not warmup:
        return after
    return optax.join_schedules([optax.linear_schedule(peak / warmup, peak, warmup), after], [warmup])


class Trainer:
    """A model with its optimiser, and their pure functions compiled for a placement."""

    def __init__(self, config: ConfigDict, sizes: Sizes, steps_per_epoch: int, placement: Placement) -> None:
        train = config.train
        self.model, self.placement, self._sizes = build_model(config, sizes), placement, sizes
        self._loss_weights = config.loss.to_dict()
        self._schedule = learning_rate(train, steps_per_epoch)
        self._optimizer = optax.chain(
            optax.clip_by_global_norm(train.clip_norm) if train.clip_norm else optax.identity(),
            optax.adamw(self._schedule, weight_decay=train.weight_decay),
        )
        self._average_steps = train.average_epochs * steps_per_epoch
        shapes = jax.eval_shape(self._init, 0)
        shardings = placement.for_weights(shapes)
        self.abstract_state: TrainState = with_shardings(shapes, shardings)
        self.init = jax.jit(self._init, out_shardings=shardings)
        jit_step = functools.partial(
            jax.jit,
            in_shardings=(shardings, placement.batch),
            out_shardings=(shardings, placement.replicated),
            donate_argnums=0,
        )
        self.step = self.fresh_step = jit_step(self._step)
        if folder := traces.folder_for(list(placement.replicated.device_set)):
            settings = [config.to_dict() | {"seed": None}, repr(sizes), steps_per_epoch]
            self.step = jit_step(traces.kept(self._step, folder, settings))
        self.copy = jax.jit(functools.partial(jax.tree.map, jnp.copy), out_shardings=shardings.params)
        self.gather = jax.jit(lambda params: params, out_shardings=placement.replicated)

    def _init(self, seed: int) -> TrainState:
        for_weights, for_dropout = (jax.random.fold_in(jax.random.key(seed), use) for use in range(2))
        params = init_params(self.model, self._sizes, for_weights)
        average = params if self._average_steps else None
        return TrainState(jnp.int32(0), jax.random.key_data(for_dropout), params, self._optimizer.init(params), average)

    def _step(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Float[Array, ""]]]:
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)

        def objective(params: Params) -> tuple[Array, dict[str, Array]]:
            terms = self.model.apply({"params": params}, batch, rngs={"dropout": key}, method="loss_terms")
            return total_loss(terms, self._loss_weights)  # type: ignore[arg-type]

        # Sharded weights are gathered once, so that activations stay split by example.
        whole = jax.lax.with_sharding_constraint(state.params, self.placement.replicated)
        (loss, terms), gradients = jax.value_and_grad(objective, has_aux=True)(whole)
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.params)
        params, average = optax.apply_updates(state.params, updates), state.average
        if average is not None:
            # A plain mean at first, so that the initial weights are soon forgotten.
            share = 1 / jnp.clip(state.step + 1, 1, max(self._average_steps, 1))
            average = optax.incremental_update(params, average, share)
        report = {
            "loss": loss,
            "gradient_norm": optax.tree.norm(gradients),
            "learning_rate": self._schedule(state.step),
        }
        return TrainState(state.step + 1, state.key, params, optimizer, average), terms | report  # type: ignore[arg-type]
