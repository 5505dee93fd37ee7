"""The training loop. It queues steps ahead of the devices, and reads from them only to log, validate or save."""

import collections
import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm import tqdm

from caem_jax import devices
from caem_jax.data.feeds import Feed
from caem_jax.errors import Stopped
from caem_jax.training.logs import Tally, progress_bar
from caem_jax.training.pace import Pace, Profiler
from caem_jax.training.seed import SeedRun
from caem_jax.training.step import Progress, SeedGroup

logger = logging.getLogger(__name__)


def steps_ahead() -> int:
    """Enough for an accelerator's short steps to outlast a pause of the host. A stop waits for them all."""
    return 1 if jax.default_backend() == "cpu" else 8


def fit(
    group: SeedGroup,
    feed: Feed,
    seeds: Sequence[SeedRun],
    with_bar: bool = True,
    with_signals: bool = True,
    profile: int = 0,
) -> None:
    """Trains each seed from its newest checkpoint to the end. It then has its `best` weights, or a `failure`.

    The first `profile` steps are traced, into the first seed's folder.
    """
    never = contextlib.nullcontext(lambda _: False)
    with stop_requests() if with_signals else never as should_stop, contextlib.ExitStack() as stack:
        resumed = {lane: stack.enter_context(seed.opened()) for lane, seed in enumerate(seeds)}
        is_first = devices.is_first_process()
        bar = stack.enter_context(
            progress_bar(min(seed.start for seed in seeds), seeds[0].total, with_bar and is_first)
        )
        profiler = stack.enter_context(Profiler(seeds[0].folder, profile if is_first else 0))
        _Steps(group, seeds, resumed, bar).run(feed, should_stop, profiler)
    # The request may have come during the last validation. Several processes have a watchdog for that.
    if jax.process_count() == 1 and should_stop(seeds[0].total):
        raise Stopped("Stopped and saved after the last step. Run the same command to score the run.")


class _Steps:
    """All seeds take each step together, each in its lane of the group's arrays.

    A seed whose checkpoint is ahead waits until the others reach it. Its lane, like that of a seed that has diverged,
    computes values that nobody reads. So the program, and with it every bit, is that of a run that never stopped.
    """

    def __init__(self, group: SeedGroup, seeds: Sequence[SeedRun], resumed: dict[int, Progress], bar: tqdm) -> None:
        self._group = group
        self._seeds = seeds
        self._waiting = resumed
        self._bar = bar
        self._unread: collections.deque[tuple[int, Tally, bool]] = collections.deque()
        self._pace = Pace(group.size * group.trainer.placement.batch_size)
        self._saved_at = time.monotonic()

    def run(self, feed: Feed, should_stop: Callable[[int], bool], profiler: Profiler) -> None:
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
            for step, step_input in enumerate(self._pace.timed(inputs), start + 1):
                with profiler.step(step):
                    progress = group.step(progress, step_input, store)
                profiler.end_after(progress)
                stopping = should_stop(step) and step < total
                pausing = stopping or any(seed.pauses_at(step) for seed in seeds)
                self._unread.append((step, progress[1], pausing or seeds[0].logs_at(step)))
                while len(self._unread) > (0 if pausing else ahead):
                    self._read(*self._unread.popleft())
                if pausing:
                    with self._pace.left_out():
                        self._pause(step, progress, stopping)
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
        self._pace.steps += 1
        if is_wanted:
            losses = []
            tallies = self._group.fetch(tally)
            pace = self._pace.since_last_row() if self._seeds[0].logs_at(step) else {}
            for seed, own in zip(self._seeds, tallies, strict=True):
                if seed.trains_at(step):
                    seed.read(step, own, pace)
                    if seed.failure is None:
                        losses.append(own.means(self._group.trainer.metric_names)["loss"])
                    elif not all(other.failure for other in self._seeds):
                        logger.warning("Seed %d diverged at step %d. The others go on.", seed.seed, own.diverged_at)
            if losses:
                self._bar.set_postfix(loss=f"{np.mean(losses):.3f}", refresh=False)
        else:
            tally.steps.block_until_ready()  # Nothing is fetched. It only keeps the queue short.
        self._bar.update()

    def _pause(self, step: int, progress: Progress, stopping: bool) -> None:
        is_save_due = stopping or self._is_save_due()
        for lane, seed in enumerate(self._seeds):
            if seed.trains_at(step):
                seed.pause(step, self._group.pick(progress, lane)[0], is_save_due)
            if jax.process_count() > 1 and self._group.size > 1:
                seed.checkpoints.wait()  # Two saves in the background would meet at each other's barriers.
        if is_save_due:
            self._saved_at = time.monotonic()

    def _is_save_due(self) -> bool:
        """By the first process's clock, since all must save together."""
        train = self._seeds[0].settings.train
        is_due = not train.keep_checkpoints or time.monotonic() - self._saved_at >= train.checkpoint_seconds
        return is_due if jax.process_count() == 1 else bool(multihost_utils.broadcast_one_to_all(np.int32(is_due)))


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
