"""The video store and the batch settings that a config asks for."""

import dataclasses
from collections.abc import Callable

from ml_collections import ConfigDict

from caem_jax.config.keys import RunSettings, Settings, key, same_as
from caem_jax.data.sums import Sums
from caem_jax.data.words import TextSettings
from caem_jax.inputs.augmentation import TcaSettings, build_augmentation
from caem_jax.inputs.pipeline import BatchSettings
from caem_jax.inputs.videos import VideoStore
from caem_jax.models.build import ModelSettings, build_model
from caem_jax.storage.model_folder import Sizes

_FREE = {"on_resume": "any", "at_inference": True}


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputSettings(Settings):
    batch_size: int = key("train.batch_size", 64, "Examples in a step, over all devices.", least=1, at_inference=True)
    placement: str = key(
        "data.placement",
        "auto",
        "Where the training features live and are pooled into tokens.",
        choices=("auto", "host", "device"),
        **_FREE,
    )
    cache_gb: float = key(
        "data.cache_gb",
        4.0,
        "Each process's memory for cached videos. On a CPU it is also the room for data.placement=device.",
        least=0,
        **_FREE,
    )
    threads: int = key("data.threads", 2, "Threads that build batches on the host.", least=1, **_FREE)
    mask_probability: float = key("loss.mask_probability", 0.15, "The chance that a word is masked.", least=0, most=1)
    word_weight: float = same_as("loss.word")
    rarity: float = key(
        "train.rarity", 0.0, "The power of the weight that rare positions get in the loss.", least=0, most=1
    )


def video_store(config: ConfigDict, sizes: Sizes, read: Callable[[str], Sums], videos: int) -> VideoStore:
    sampling, budget = build_model(config, sizes).backbone.sampling, InputSettings.of(config).cache_gb
    return VideoStore(read, sampling, width=sizes.feature_width, videos=videos, budget_gb=budget)


def batch_settings(config: ConfigDict, sizes: Sizes) -> BatchSettings:
    inputs, tca = InputSettings.of(config), TcaSettings.of(config)
    # A vector in context gives away its neighbours, so whole sentences have no masked words.
    masks = inputs.word_weight and not TextSettings.of(config).reads_sentences
    return BatchSettings(
        seed=RunSettings.of(config).seed,
        batch_size=inputs.batch_size,
        branches=ModelSettings.of(config).branches,
        word_classes=sizes.word_classes,
        tca_probability=tca.probability,
        tca_rule=tca.rule,
        mask_probability=inputs.mask_probability if masks else 0.0,
        rarity=inputs.rarity,
        augmentation=build_augmentation(config),
    )
