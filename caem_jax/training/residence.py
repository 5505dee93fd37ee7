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
from caem_jax.inputs.assembly import InputSettings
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
        step = program_bytes(group.compiled(feed.longest_input(), feed.abstract_store))
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return math.inf
    beside = bytes_on_a_device((group.trainer.abstract_state, group.abstract[0].params))
    return step - bytes_on_a_device(feed.abstract_store) + beside


def _room(config: ConfigDict, group: SeedGroup, feed: DeviceFeed, needed: int) -> tuple[float, str]:
    """The bytes that the data may take on each device, and where that figure comes from."""
    if (limit := devices.memory_limit()) is None:
        return InputSettings.of(config).cache_gb * 1e9 / jax.local_device_count(), "which data.cache_gb sets on a CPU"
    if needed > USABLE_SHARE * limit:  # No need to compile.
        return USABLE_SHARE * limit, "even without the model"
    return max(USABLE_SHARE * limit - _model_bytes(group, feed), 0), "beside the model"


def _on_any_process(condition: bool) -> bool:
    """Hosts whose memory differs must still decide alike."""
    return condition if jax.process_count() == 1 else bool(multihost_utils.process_allgather(np.array(condition)).any())


def _require_room_for_seeds(group: SeedGroup, feed: Feed) -> None:
    if group.size == 1 or (limit := devices.memory_limit()) is None:
        return
    if _on_any_process((needed := _model_bytes(group, feed)) > limit):
        raise DoesNotFit(
            f"{group.size} seeds together need {'more' if math.isinf(needed) else describe_bytes(needed)} on a device "
            f"that has {describe_bytes(limit)}. Give fewer --seeds at a time, in the same --workdir."
        )


def choose_feed(
    config: ConfigDict, group: SeedGroup, seeds: Sequence[TrainBatches], rows: Mapping[str, int], val_bytes: int
) -> Feed:
    """`rows` gives each video's length, and `val_bytes` what the val split's inputs would add on a device."""
    settings = InputSettings.of(config)
    asked, placement, reason = settings.placement, group.trainer.placement, "batches are built on the host"
    feed: Feed = HostFeed(seeds, placement, settings.threads)
    if asked != "host":
        on_device = DeviceFeed(seeds, placement, np.array([rows[video] for video in seeds[0].videos]))
        needed = bytes_on_a_device(on_device.abstract_store) + val_bytes
        room, source = _room(config, group, on_device, needed)
        reason = (
            f"the data takes {describe_bytes(needed)} on each device, "
            f"and there is room for {describe_bytes(room)}, {source}"
        )
        if not _on_any_process(needed > room):
            feed = on_device
        elif asked == "device":
            raise DoesNotFit(
                f"data.placement=device does not fit: {reason}. "
                "Use --config.data.placement=host, which takes data of any size"
                + (", or raise data.cache_gb." if devices.memory_limit() is None else ".")
            )
    if feed.name == "host":
        _require_room_for_seeds(group, feed)
    logger.info("data.placement=%s%s: %s.", asked, f" picked {feed.name}" if asked == "auto" else "", reason)
    return feed
