"""Lets runs of the same network share their jitted functions, since tracing them is most of a tiny run's time.

Runs in other processes share nothing, so the tests of those still show that a newly traced step resumes exactly.
A test that patches what is traced must make its own `Trainer`, and not go through `train`.
"""

import contextlib
import copy
import functools
import types
from unittest import mock

import cachetools
import jax
from flax.core import Scope

_made = cachetools.LRUCache(80)
_OF_THE_STEP = "epochs learning_rate schedule warmup_epochs weight_decay clip_norm average_epochs freeze"


def _once(key, make):
    if key not in _made:
        _made[key] = make()
    return _made[key]


def _trainer(make, settings, sizes, steps_per_epoch, placement):
    if settings.own_classes():  # Their files may have changed.
        return make(settings, sizes, steps_per_epoch, placement)
    # The trainer gets only what the key holds, so it fails loudly if it comes to need more.
    train = types.SimpleNamespace(**{name: getattr(settings.train, name) for name in _OF_THE_STEP.split()})
    arguments = (types.SimpleNamespace(model=settings.model, train=train), sizes, steps_per_epoch)
    return _once(repr([*arguments, vars(placement)]), lambda: make(*arguments, placement))


def _initial(init, model, sizes, key):
    jitted = _once((type(model.backbone), repr([model, sizes])), lambda: jax.jit(functools.partial(init, model, sizes)))
    return jitted(key)


def _param(scope, param, name, init, *arguments, **options):
    """Flax traces a weight's initialiser at every use, only to compare shapes. A shape that is given needs no trace."""
    value = scope.get_variable("params", name)
    if hasattr(value, "shape") and arguments and isinstance(arguments[0], tuple) and value.shape == arguments[0]:
        scope.reserve(name, "params")
        return value
    return param(scope, name, init, *arguments, **options)


def _group(make, trainer, seeds, *more):
    key = (trainer, len(seeds), repr([seeds[0].buckets, *more]))
    group = copy.copy(_once(key, lambda: make(trainer, seeds, *more)))
    group._compiled = {}  # These are known by shapes alone. jit's own cache tells all kinds of input apart.
    return group


@contextlib.contextmanager
def sharing():
    from caem_jax.backbones import build
    from caem_jax.evaluation.evaluator import Evaluator
    from caem_jax.training import run, step

    compiled = Evaluator.compiled
    initial = functools.partial(_initial, build.init_params)

    def compiled_once(evaluator, function):
        if getattr(function, "func", None) != evaluator.model.apply or evaluator.settings.own_classes():
            return compiled(evaluator, function)
        key = (evaluator.model, repr([function.args, function.keywords]), evaluator._placement.replicated)
        return _once(key, lambda: compiled(evaluator, function))

    with (
        mock.patch.object(run, "Trainer", functools.partial(_trainer, run.Trainer)),
        mock.patch.object(run, "SeedGroup", functools.partial(_group, run.SeedGroup)),
        mock.patch.object(build, "init_params", initial),
        mock.patch.object(step, "init_params", initial),
        mock.patch.object(Scope, "param", functools.partialmethod(_param, Scope.param)),
        mock.patch.object(Evaluator, "compiled", compiled_once),
    ):
        yield
