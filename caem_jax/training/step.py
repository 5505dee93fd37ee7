"""The training state, the optimiser and one step of them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float, Int, UInt32
from ml_collections import ConfigDict

from caem_jax.batch import Batch
from caem_jax.devices import Placement, with_shardings
from caem_jax.models.build import Params, build_model, init_params
from caem_jax.models.counterfactual import total_loss
from caem_jax.precision import describe_precision, products_at
from caem_jax.storage.model_folder import Sizes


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
        self.model, self.placement, self._sizes = build_model(config, sizes, placement.platform), placement, sizes
        self._loss_weights = config.loss.to_dict()
        # A step reports some of these.
        self.metric_names = sorted([*self._loss_weights, "loss", "gradient_norm", "learning_rate"])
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
        self.step = self.fresh_step = jax.jit(
            self.update,
            in_shardings=(shardings, placement.batch),
            out_shardings=(shardings, placement.replicated),
            donate_argnums=0,
        )
        self.copy = jax.jit(functools.partial(jax.tree.map, jnp.copy), out_shardings=shardings.params)
        self.gather = jax.jit(lambda params: params, out_shardings=placement.replicated)

    def _init(self, seed: int) -> TrainState:
        for_weights, for_dropout = (jax.random.fold_in(jax.random.key(seed), use) for use in range(2))
        params = init_params(self.model, self._sizes, for_weights)
        average = params if self._average_steps else None
        return TrainState(jnp.int32(0), jax.random.key_data(for_dropout), params, self._optimizer.init(params), average)

    @functools.cached_property
    def precision(self) -> dict[str, Any]:
        return describe_precision(self.model.dtype, self.model.backbone.precision)

    def loss_terms(self, state: TrainState, params: Params, batch: Batch) -> Any:
        """With the dropout of the state's step."""
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
        return self.model.apply({"params": params}, batch, rngs={"dropout": key}, method="loss_terms")

    def update(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Float[Array, ""]]]:
        """One step and its metrics, as a pure function."""

        def objective(params: Params) -> tuple[Array, dict[str, Array]]:
            return total_loss(self.loss_terms(state, params, batch), self._loss_weights)

        # Sharded weights are gathered once, so that activations stay split by example.
        whole = jax.lax.with_sharding_constraint(state.params, self.placement.replicated)
        with products_at(self.model.backbone.precision):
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
