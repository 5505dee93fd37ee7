"""The video store and the batch settings that a config asks for."""

from collections.abc import Callable

from ml_collections import ConfigDict

from caem_jax.data.sums import Sums
from caem_jax.inputs.pipeline import BatchSettings
from caem_jax.inputs.videos import VideoStore
from caem_jax.models.build import build_model
from caem_jax.storage.model_folder import Sizes


def video_store(config: ConfigDict, sizes: Sizes, read: Callable[[str], Sums], videos: int) -> VideoStore:
    sampling = build_model(config, sizes).backbone.sampling
    return VideoStore(read, sampling, width=sizes.feature_width, videos=videos, budget_gb=config.data.cache_gb)


def batch_settings(config: ConfigDict, sizes: Sizes) -> BatchSettings:
    return BatchSettings(
        seed=config.seed,
        batch_size=config.train.batch_size,
        branches=2 if config.caf.enabled else 1,
        word_classes=sizes.word_classes,
        tca_probability=config.tca.probability,
        tca_rule=config.tca.rule,
        mask_probability=config.loss.mask_probability if config.loss.word else 0.0,
        rarity=config.train.rarity,
    )
