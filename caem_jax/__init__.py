"""CAEM, de-biased temporal sentence grounding, in JAX and Flax. docs/api.md describes every name in `__all__`."""

from etils import epy

from caem_jax import _released
from caem_jax.version import __version__ as __version__

_released.install()

# Loaded on first use, so that commands without a model never import JAX.
with epy.lazy_api_imports(globals()):
    from caem_jax.api import Result, evaluate, sweep, train, train_seeds
    from caem_jax.batch import Labels, Sampling, Text, TimedVideo, Video
    from caem_jax.config.keys import option, same_as
    from caem_jax.config.loading import load_config
    from caem_jax.data.benchmarks import Benchmark
    from caem_jax.encoders.protocols import EncodedSentences, SentenceEncoder
    from caem_jax.errors import CaemError
    from caem_jax.evaluation.scoring import score_report as score
    from caem_jax.inference.grounder import EncodedVideo, Grounder, Moment
    from caem_jax.inference.zero_shot import ZeroShot
    from caem_jax.inputs.augmentation import Augmentation
    from caem_jax.inputs.tca import Edits, Piece
    from caem_jax.models.backbone import Backbone, Proposals
    from caem_jax.models.dropout import Dropout
    from caem_jax.models.layers import length_mask
    from caem_jax.models.matcher import Matcher
    from caem_jax.models.terms import Forward, Loss
    from caem_jax.report.page import write_report
    from caem_jax.search.library import Match, VideoLibrary
    from caem_jax.spans import span_iou
    from caem_jax.training.callbacks import LogRow, StopTraining
    from caem_jax.training.contract import check_backbone

__all__ = [  # noqa: RUF022
    # Answering queries
    "Grounder",
    "ZeroShot",
    "Moment",
    "EncodedVideo",
    "VideoLibrary",
    "Match",
    "CaemError",
    # Training and scoring
    "load_config",
    "train",
    "train_seeds",
    "sweep",
    "evaluate",
    "score",
    "write_report",
    "Result",
    "LogRow",
    "StopTraining",
    # Your own parts
    "Backbone",
    "Matcher",
    "check_backbone",
    "Sampling",
    "Video",
    "TimedVideo",
    "Text",
    "Labels",
    "Proposals",
    "Dropout",
    "length_mask",
    "span_iou",
    "Loss",
    "Forward",
    "Augmentation",
    "Edits",
    "Piece",
    "SentenceEncoder",
    "EncodedSentences",
    "Benchmark",
    "option",
    "same_as",
]
