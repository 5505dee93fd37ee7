"""What the trainer, `Grounder` and the exports rely on in a backbone or a loss, as checks on made-up inputs."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from caem_jax.backbones.backbone import Backbone
from caem_jax.backbones.build import Objective, Params, build_model, init_params
from caem_jax.backbones.counterfactual import Counterfactual
from caem_jax.backbones.losses import Forward
from caem_jax.batch import Batch, Sampling, Sizes, by_view
from caem_jax.config.loading import read_settings
from caem_jax.config.settings import Settings
from caem_jax.data.pooling import running_sums
from caem_jax.data.vocabulary import Vocabulary
from caem_jax.errors import CaemError, some_of
from caem_jax.paper.heads import Proposals
from caem_jax.readers.annotations import Query
from caem_jax.training.data import make_batches

_BATCH = 5  # Odd, so that it is seldom mistaken for another axis.
_TOLERANCE = 1e-4


def _demand(part: object, is_met: Any, what: str) -> None:
    if not is_met:
        raise CaemError(f"{type(part).__name__} breaks its contract: {what}. See docs/extending.md.")


def _awkward_batch(settings: Settings, sizes: Sizes) -> Batch:
    """A moment that fills its video, one shorter than a row, a one-word query, a video of zeros, and two moments."""
    random = np.random.default_rng(0)
    videos = {name: random.normal(size=(rows, sizes.feature_width)) for name, rows in (("full", 10), ("long", 300))}
    videos["zeros"] = np.zeros((1, sizes.feature_width))
    queries = [
        Query(0, "full", "a b c", 10, ((0, 10),)),
        Query(1, "long", "d e", 600, ((31, 32),)),
        Query(2, "zeros", "f", 0.4, ((0.39, 0.4),)),
        Query(3, "full", "g a b c d", 10, ((1, 4), (6, 7))),
        Query(4, "long", "c g", 600, ((300, 500),)),
    ]
    vectors = random.normal(size=(7, sizes.word_width)).astype(np.float32)
    sentences = Vocabulary(list("abcdefg"), vectors, settings.text.max_words).sentences(q.sentence for q in queries)
    settings = settings.changed({"train.batch_size": _BATCH, "tca.probability": 1})
    sums = {name: running_sums(rows, False) for name, rows in videos.items()}
    return make_batches(settings, sizes, queries, sentences, sums.__getitem__, len(sums)).batch(0)


def _shape(value: Any) -> tuple[int, ...] | None:
    return getattr(value, "shape", None)


def _require_parts(backbone: Backbone) -> None:
    demand = functools.partial(_demand, backbone)
    sampling = backbone.sampling
    is_sampling = isinstance(sampling, Sampling) and sampling.kind in ("instants", "release", "clips", "padded")
    demand(is_sampling, "sampling must be a property that gives a Sampling")
    cells = backbone.cells
    is_valid = cells is None or (isinstance(cells, np.ndarray) and cells.shape[1:] == (2,) and cells.dtype.kind == "i")
    demand(is_valid, "cells must be a property that gives a NumPy array [cells, 2] of whole numbers, or None")
    for method, name in ((backbone.encoder, "encoders"), (backbone.head, "head")):
        is_named = getattr(method(name), "name", None) == name
        demand(is_named, f"{method.__name__}(name) must return a Flax module made with name=name")


def require_contract(settings: Settings, sizes: Sizes) -> None:
    """The part of the contract that needs no arithmetic, for the backbone, the losses and the augmentation."""
    model = build_model(settings.model, sizes)
    backbone = model.backbone
    demand = functools.partial(_demand, backbone)
    _require_parts(backbone)
    objective = Objective(settings.model, model)
    batch = _awkward_batch(settings, sizes)

    def trace(batch: Batch) -> None:
        keys = dict.fromkeys(("params", "dropout"), jax.random.key(0))
        outputs, variables = model.init_with_output(keys, batch.video, batch.text, batch.labels.moment)
        demand(set(variables) <= {"params"}, "its modules may have weights, but no other variables")
        own = jax.tree.map(lambda x: x[0], outputs)
        for name in ("event", "query"):
            shape = _shape(getattr(own, name, None)) or ()
            demand(len(shape) == 2, f"the head must return a NamedTuple whose `{name}` is [batch, embedding]")
        proposals = backbone.propose(own)
        demand(isinstance(proposals, Proposals), "propose must return Proposals")
        found = tuple(map(_shape, proposals))
        cells = (found[1] or (0,))[-1] if backbone.cells is None else len(backbone.cells)
        demand(
            found == ((_BATCH, cells, 2), (_BATCH, cells)),
            f"for {_BATCH} examples and {cells} cells, propose must give spans [{_BATCH}, {cells}, 2] and scores "
            f"[{_BATCH}, {cells}], not {found[0]} and {found[1]}",
        )
        saliency = backbone.saliency(own)
        shape = _shape(saliency) or ()
        is_curve = len(shape) == 2 and shape[0] == _BATCH
        demand(saliency is None or is_curve, f"saliency must give [batch, parts] or None, not {shape}")
        labels = jax.tree.map(lambda at, x: jax.tree.map(lambda x: x[at], x), by_view(0, ...), batch.labels)
        terms = backbone.losses(own, labels)
        demand(isinstance(terms, dict) and terms, "losses must return a dict of terms")
        for name, term in terms.items():
            given = _shape(term)
            demand(name in objective.weights, f"its term {name!r} needs a field such as `{name}_weight: float = 1.0`")
            demand(given in ((), (_BATCH,)), f"its term {name!r} must be [batch] or one value, not {given}")
        forward = Forward(outputs, jax.vmap(backbone.propose)(outputs), batch.labels)
        wanted = (model.branches, _BATCH)
        for loss in (loss for loss in objective.further if model.branches >= loss.least_branches):
            given = _shape(loss(forward))
            what = f"it must return [views, batch], here {wanted}, or one value, not {given}"
            _demand(loss, given in ((), wanted), what)

    jax.eval_shape(trace, batch)


def check_backbone(backbone: type[Backbone] | str, overrides: Mapping[str, Any] | None = None) -> None:
    """Raises a `CaemError` unless a backbone keeps the contract. Call it in your own tests.

    Beside the shapes, it checks that losses and gradients are finite on awkward moments, that both branches learn,
    that scores and saliency lie from 0 to 1, that an answer depends neither on padding nor on the rest of its batch,
    and that the batch's size can be left open for an export.

    Args:
        backbone: The class, or its import path.
        overrides: Config keys and options to check it with. The others are those of `demo`.

    Example:
        caem_jax.check_backbone(ConvNet, {"model.clips": 8})
    """
    settings = read_settings("demo", {"model.backbone": backbone, **(overrides or {})})
    sizes = Sizes(feature_width=24, word_width=24, word_classes=8)
    require_contract(settings, sizes)
    model = build_model(settings.model, sizes)
    batch = _awkward_batch(settings, sizes)
    params = jax.jit(lambda: init_params(model, sizes, jax.random.key(0)))()
    _require_learning(settings, model, params, batch)
    _require_answers(build_model(settings.model, sizes, platform="any"), params, batch)


def _require_learning(settings: Settings, model: Counterfactual, params: Params, batch: Batch) -> None:
    gradient = jax.jit(jax.grad(Objective(settings.model, model).__call__, has_aux=True))
    gradients, terms = jax.device_get(gradient(params, batch, jax.random.key(0)))
    flat = traverse_util.flatten_dict(gradients, sep="/")
    wrong = [name for name, value in (terms | flat).items() if not np.isfinite(value).all()]
    _demand(model.backbone, not wrong, f"on awkward moments these losses or gradients are not finite: {some_of(wrong)}")
    for branch in range(model.branches):
        learns = any(value[branch].any() for name, value in flat.items() if name.startswith("encoders/"))
        _demand(model.backbone, learns, "no gradient reaches the encoder's weights")


def _require_answers(model: Counterfactual, params: Params, batch: Batch) -> None:
    @jax.jit
    def propose(video: Any, text: Any) -> Any:
        answer: Any = model.apply({"params": params}, video, text, method="answer")
        return jax.tree.leaves((answer.proposals, answer.saliency))

    video = jax.tree.map(lambda views: views[0], batch.video)
    text = batch.text._replace(masked=np.full((_BATCH, 1), -1, np.int32))
    whole = jax.device_get(propose(video, text))
    spans, *scores = whole
    is_valid = np.isfinite(spans).all() and all(((own >= 0) & (own <= 1 + _TOLERANCE)).all() for own in scores)
    _demand(model.backbone, is_valid, "spans must be finite, and scores must lie from 0 to 1, as must any saliency")

    # The query with the most padding, but for that of the video of zeros, whose answer may ignore the query.
    row = min(np.flatnonzero(video.tokens.any(axis=(1, 2))), key=lambda row: text.length[row])
    words = int(text.length[row])
    video, text = jax.tree.map(lambda x: x[row : row + 1], (video, text))
    alone = propose(video, text._replace(vectors=text.vectors[:, :words], characters=text.characters[:, :words]))
    is_same = all(np.allclose(a[:, 0], b[:, row], atol=_TOLERANCE) for a, b in zip(alone, whole, strict=True))
    _demand(model.backbone, is_same, "an answer changes with the query's padding or with the rest of its batch")
    # The StableHLO export leaves the batch's size open. Code that needs a number there fails with its own traceback.
    (size,) = jax.export.symbolic_shape("batch")
    jax.eval_shape(propose, *jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), (video, text)))
