"""The training state, the optimiser and one step of them."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jax import Array
from jaxtyping import Float, Int, UInt32
from ml_collections import ConfigDict

from caem_jax.batch import Batch
from caem_jax.devices import Placement, with_shardings
from caem_jax.inputs.assembly import InputSettings
from caem_jax.inputs.feeds import batch_shardings
from caem_jax.models.build import Params, build_model, init_params
from caem_jax.models.counterfactual import total_loss
from caem_jax.models.terms import REPORTED, Loss, build_terms, loss_weights
from caem_jax.precision import describe_precision, products_at
from caem_jax.storage.model_folder import Sizes
from caem_jax.training.fine_tuning import frozen_mask
from caem_jax.training.optimizer import OptimizerSettings, build_optimizer, learning_rate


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


def placement_of(config: ConfigDict, devices: Any = None, platform: str | None = None) -> Placement:
    return Placement(InputSettings.of(config).batch_size, OptimizerSettings.of(config).shard_weights, devices, platform)


class Trainer:
    """A model with its optimiser, and their pure functions compiled for a placement."""

    def __init__(self, config: ConfigDict, sizes: Sizes, steps_per_epoch: int, placement: Placement) -> None:
        settings = OptimizerSettings.of(config)
        self.model, self.placement, self._sizes = build_model(config, sizes, placement.platform), placement, sizes
        self._config, self._schedule = config, learning_rate(settings, steps_per_epoch)
        self._optimizer = build_optimizer(settings, self._schedule)
        self._average_steps = settings.average_epochs * steps_per_epoch
        shapes = jax.eval_shape(self._init, 0)
        self._frozen = frozen_mask(config, shapes.params)
        shardings = placement.for_weights(shapes)
        self.abstract_state: TrainState = with_shardings(shapes, shardings)
        self.init = jax.jit(self._init, out_shardings=shardings)
        self.step = self.fresh_step = jax.jit(
            self.update,
            in_shardings=(shardings, batch_shardings(placement)),
            out_shardings=(shardings, placement.replicated),
            donate_argnums=0,
        )
        self.copy = jax.jit(functools.partial(jax.tree.map, jnp.copy), out_shardings=shardings.params)
        self.gather = jax.jit(lambda params: params, out_shardings=placement.replicated)

    @functools.cached_property
    def _further(self) -> list[Loss]:
        return build_terms(self._config)

    @functools.cached_property
    def _loss_weights(self) -> dict[str, float]:
        return loss_weights(self._config, self.model.backbone, self._further)

    @functools.cached_property
    def metric_names(self) -> list[str]:
        """A step reports some of these."""
        return sorted([*self._loss_weights, *REPORTED])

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

    def loss_terms(self, state: TrainState, params: Params, batch: Batch) -> Any:
        """With the dropout of the state's step."""
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
        return self.model.apply({"params": params}, batch, self._further, rngs={"dropout": key}, method="loss_terms")

    def _unless_frozen(self, old: Params, new: Params) -> Params:
        return jax.tree.map(lambda frozen, before, after: before if frozen else after, self._frozen, old, new)

    def update(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Float[Array, ""]]]:
        """One step and its metrics, as a pure function."""

        def objective(params: Params) -> tuple[Array, dict[str, Array]]:
            params = jax.tree.map(lambda frozen, x: jax.lax.stop_gradient(x) if frozen else x, self._frozen, params)
            return total_loss(self.loss_terms(state, params, batch), self._loss_weights)

        # Sharded weights are gathered once, so that activations stay split by example.
        whole = jax.lax.with_sharding_constraint(state.params, self.placement.replicated)
        with products_at(self.model.backbone.precision):
            (loss, terms), gradients = jax.value_and_grad(objective, has_aux=True)(whole)
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.params)
        params, average = self._unless_frozen(state.params, optax.apply_updates(state.params, updates)), state.average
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
