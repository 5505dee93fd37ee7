"""Decides where the training data lives, from `data.placement` and the memory that there is."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from ml_collections import ConfigDict

from caem_jax import devices
from caem_jax.errors import DoesNotFit
from caem_jax.inputs.feeds import DeviceFeed, Feed, HostFeed
from caem_jax.inputs.pipeline import TrainBatches
from caem_jax.training.group import SeedGroup

logger = logging.getLogger(__name__)

USABLE_SHARE = 0.9  # The rest is for fragmentation, pooling and validation.


def describe_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count / 1e3:.1f} kB"


def bytes_on_a_device(shapes: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def program_bytes(compiled: Any) -> int:
    """The compiler's figure for one device: arguments, results and scratch space."""
    memory = compiled.memory_analysis()
    resident = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return resident + memory.temp_size_in_bytes


def _model_bytes(group: SeedGroup, feed: Feed) -> float:
    """What training needs on a device beside the data: the step, a copy of the state to save, and the best weights."""
    try:
        step = program_bytes(group.trace(feed).lower().compile())
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return math.inf
    return step + bytes_on_a_device((group.trainer.abstract_state, group.abstract[0].params))


def _room(config: ConfigDict, group: SeedGroup, on_host: HostFeed) -> tuple[float, str]:
    """The bytes that the data may take on each device, and where that figure comes from."""
    if (limit := devices.memory_limit()) is None:
        return config.data.cache_gb * 1e9 / jax.local_device_count(), "which data.cache_gb sets on a CPU"
    model = _model_bytes(group, on_host)
    if group.size > 1 and _on_any_process(model > limit):
        raise DoesNotFit(
            f"{group.size} seeds together need {'more' if math.isinf(model) else describe_bytes(model)} on a device "
            f"that has {describe_bytes(limit)}. Give fewer --seeds at a time, in the same --workdir."
        )
    return max(USABLE_SHARE * limit - model, 0), f"beside the model on a device of {describe_bytes(limit)}"


def _on_any_process(condition: bool) -> bool:
    """Hosts whose memory differs must still decide alike."""
    return condition if jax.process_count() == 1 else bool(multihost_utils.process_allgather(np.array(condition)).any())


def choose_feed(
    config: ConfigDict, group: SeedGroup, seeds: Sequence[TrainBatches], rows: Mapping[str, int], val_bytes: int
) -> Feed:
    """`rows` gives each video's length, and `val_bytes` what the val split's inputs would add on a device."""
    asked, placement = config.data.placement, group.trainer.placement
    on_host = HostFeed(seeds, placement, config.data.threads)
    room, source = _room(config, group, on_host)
    if asked == "host":
        logger.info("data.placement=host: batches are built on the host.")
        return on_host
    on_device = DeviceFeed(seeds, placement, np.array([rows[video] for video in seeds[0].videos]))
    needed = bytes_on_a_device(on_device.abstract_store) + val_bytes
    sizes = f"the data takes {describe_bytes(needed)} on each device, and there is room for {describe_bytes(room)}"
    chosen = on_host if _on_any_process(needed > room) else on_device
    if asked == "device" and chosen is on_host:
        raise DoesNotFit(
            f"data.placement=device does not fit: {sizes}, {source}. "
            "Use --config.data.placement=host, which takes data of any size."
        )
    picked = f" picked {chosen.name}" if asked == "auto" else ""
    logger.info("data.placement=%s%s: %s, %s.", asked, picked, sizes, source)
    return chosen
