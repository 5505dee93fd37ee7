"""The training loop. It queues steps ahead of the devices, and reads from them only to log, validate or save."""

import collections
import contextlib
import logging
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from caem_jax.data.feeds import Feed
from caem_jax.errors import Stopped
from caem_jax.training.logs import RunLog, Tally
from caem_jax.training.seed import SeedRun
from caem_jax.training.step import Progress, SeedGroup

logger = logging.getLogger(__name__)


def steps_ahead() -> int:
    """Enough for an accelerator's short steps to outlast a pause of the host. A stop waits for them all."""
    return 1 if jax.default_backend() == "cpu" else 8


def fit(
    group: SeedGroup, feed: Feed, seeds: Sequence[SeedRun], with_bar: bool = True, with_signals: bool = True
) -> None:
    """Trains each seed from its newest checkpoint to the end. It then has its `best` weights, or a `failure`."""
    never = contextlib.nullcontext(lambda _: False)
    with stop_requests() if with_signals else never as should_stop, contextlib.ExitStack() as stack:
        for seed in seeds:
            stack.enter_context(seed.checkpoints_open())
        resumed = {lane: seed.resume() for lane, seed in enumerate(seeds)}
        furthest_behind = min(seeds, key=lambda seed: seed.start)
        logs = [stack.enter_context(seed.log_open(with_bar and seed is furthest_behind)) for seed in seeds]
        _Steps(group, seeds, resumed, logs).run(feed, should_stop)
    # The request may have come during the last validation. Several processes have a watchdog for that.
    if jax.process_count() == 1 and should_stop(seeds[0].total):
        raise Stopped("Stopped and saved after the last step. Run the same command to score the run.")


class _Steps:
    """All seeds take each step together, each in its lane of the group's arrays.

    A seed whose checkpoint is ahead waits until the others reach it. Its lane, like that of a seed that has diverged,
    computes values that nobody reads. So the program, and with it every bit, is that of a run that never stopped.
    """

    def __init__(
        self, group: SeedGroup, seeds: Sequence[SeedRun], resumed: dict[int, Progress], logs: Sequence[RunLog]
    ) -> None:
        self._group = group
        self._seeds = seeds
        self._waiting = resumed
        self._logs = logs
        self._unread: collections.deque[tuple[int, Tally, bool]] = collections.deque()
        self._loss = math.nan

    def run(self, feed: Feed, should_stop: Callable[[int], bool]) -> None:
        group = self._group
        seeds = self._seeds
        ahead = steps_ahead()
        start = min(seed.start for seed in seeds)
        total = seeds[0].total
        if all(seed.is_done_at(start) for seed in seeds):
            return
        store = feed.store
        progress = group.stack(list(self._waiting.values()))
        self._admit(start)
        with contextlib.closing(feed.steps(start, total)) as inputs:
            for step, sent in enumerate(inputs, start + 1):
                progress = group.step(progress, sent, store)
                stopping = should_stop(step) and step < total
                saving = stopping or seeds[0].saves_at(step)
                self._unread.append((step, progress[1], saving or seeds[0].logs_at(step)))
                while len(self._unread) > (0 if saving else ahead):
                    self._read(*self._unread.popleft())
                if saving:
                    self._save(step, progress)
                if all(seed.is_done_at(step) for seed in seeds):
                    return
                if stopping:
                    for seed in seeds:
                        seed.checkpoints.wait()
                    raise Stopped(f"Stopped and saved at step {step} of {total}. Run the same command to resume.")
                if joining := self._admit(step):
                    progress = group.stack([joining.get(n) or group.pick(progress, n) for n in range(group.size)])

    def _admit(self, step: int) -> dict[int, Progress]:
        """The seeds whose checkpoint is of this step, by lane."""
        return {lane: self._waiting.pop(lane) for lane in list(self._waiting) if self._seeds[lane].start == step}

    def _read(self, step: int, tally: Tally, is_wanted: bool) -> None:
        if is_wanted:
            losses = []
            for seed, own in zip(self._seeds, self._group.fetch(tally), strict=True):
                if seed.trains_at(step):
                    seed.read(step, own)
                    if seed.failure is None:
                        losses.append(own.means(self._group.trainer.metric_names)["loss"])
                    elif not all(other.failure for other in self._seeds):
                        logger.warning("Seed %d diverged at step %d. The others go on.", seed.seed, own.diverged_at)
            self._loss = float(np.mean(losses or [self._loss]))
        else:
            tally.steps.block_until_ready()  # Nothing is fetched. It only keeps the queue short.
        for log in self._logs:
            log.advance(self._loss)

    def _save(self, step: int, progress: Progress) -> None:
        for lane, seed in enumerate(self._seeds):
            if seed.trains_at(step):
                seed.save(step, self._group.pick(progress, lane)[0])
                if jax.process_count() > 1 and self._group.size > 1:
                    seed.checkpoints.wait()  # Two saves in the background would meet at each other's barriers.


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[int], bool]]:
    """Yields a function to call with every step's number. A second Ctrl-C ends the run at once."""
    alone = jax.process_count() == 1
    asked = threading.Event()

    def handle(number: int, _: object) -> None:
        if asked.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.set()
        if not alone:
            # jax.distributed owns SIGTERM, and tells the other processes.
            os.kill(os.getpid(), signal.SIGTERM)

    numbers = [signal.SIGINT, signal.SIGTERM] if alone else [signal.SIGINT]
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in numbers if on_main_thread}
    try:
        yield (lambda _: asked.is_set()) if alone else multihost_utils.reached_preemption_sync_point
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
