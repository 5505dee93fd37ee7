"""CAEM, de-biased temporal sentence grounding, in JAX and Flax. docs/reference.md describes every name in `__all__`."""

from etils import epy

__version__ = "0.4.0"

# Loaded on first use, so that commands without a model never import JAX.
with epy.lazy_api_imports(globals()):
    from caem_jax.api.models import Answer, Result, evaluate, export, import_checkpoint, predict
    from caem_jax.api.page import serve
    from caem_jax.api.training import Sweep, check, prepare, sweep, train, train_seeds
    from caem_jax.api.videos import extract, index_videos, search_videos
    from caem_jax.backbones.backbone import Backbone
    from caem_jax.backbones.losses import Forward, Loss
    from caem_jax.backbones.matcher import Matcher
    from caem_jax.batch import Labels, Sampling, Text, TimedVideo, Video
    from caem_jax.config import variants
    from caem_jax.config.loading import load_config
    from caem_jax.data.augmentations import Augmentation
    from caem_jax.data.benchmarks import Benchmark
    from caem_jax.encoders.extractor import Extractor
    from caem_jax.encoders.loading import load_text_encoder
    from caem_jax.encoders.protocols import EncodedSentences, SentenceEncoder
    from caem_jax.errors import CaemError
    from caem_jax.evaluation.report.page import write_report
    from caem_jax.evaluation.scoring import score_report as score
    from caem_jax.inference.grounder import Grounder, Moment
    from caem_jax.inference.loading import load_model
    from caem_jax.inference.windows import EncodedVideo
    from caem_jax.inference.zero_shot import ZeroShot
    from caem_jax.keys import option, same_as
    from caem_jax.paper.caf import CAEM
    from caem_jax.paper.heads import Proposals
    from caem_jax.paper.layers import Dropout, length_mask
    from caem_jax.paper.losses import caem_loss
    from caem_jax.paper.nms import top_moments
    from caem_jax.paper.tca import Edits, Piece, pool_clips, tca
    from caem_jax.profiling.benchmark import benchmark
    from caem_jax.profiling.verification import verify
    from caem_jax.search.library import VideoLibrary
    from caem_jax.search.query.matches import Match
    from caem_jax.search.query.query import Example
    from caem_jax.spans import span_iou
    from caem_jax.training.contract import check_backbone
    from caem_jax.training.logs import LogRow, StopTraining
    from caem_jax.video.decode import FrameReader

__all__ = [  # noqa: RUF022
    # The paper as a library
    "CAEM",
    "pool_clips",
    "tca",
    "caem_loss",
    "top_moments",
    "load_model",
    # Answering queries
    "Grounder",
    "ZeroShot",
    "Moment",
    "EncodedVideo",
    "CaemError",
    "predict",
    "Answer",
    # Your own videos
    "VideoLibrary",
    "Match",
    "Example",
    "index_videos",
    "search_videos",
    "serve",
    "extract",
    "Extractor",
    "FrameReader",
    "load_text_encoder",
    # Training and scoring
    "load_config",
    "variants",
    "check",
    "prepare",
    "train",
    "train_seeds",
    "sweep",
    "evaluate",
    "score",
    "write_report",
    "export",
    "import_checkpoint",
    "benchmark",
    "verify",
    "Result",
    "Sweep",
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
