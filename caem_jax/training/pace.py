"""Where a run's time goes: its rate, its waits for input, and a trace of its first steps."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from caem_jax.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)


class Pace:
    """Measures the rate of training, and its waits for input. The loop counts its finished `steps` here."""

    def __init__(self, examples_per_step: int) -> None:
        self._examples_per_step = examples_per_step
        self._restart()

    def _restart(self) -> None:
        self.steps = 0
        self._began = time.perf_counter()
        self._waited = 0.0

    def timed(self, inputs: Iterable[Any]) -> Iterator[Any]:
        self._restart()
        asked = time.perf_counter()
        for step_input in inputs:
            self._waited += time.perf_counter() - asked
            yield step_input
            asked = time.perf_counter()

    @contextlib.contextmanager
    def left_out(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._began += time.perf_counter() - began

    def since_last_row(self) -> dict[str, float]:
        seconds = time.perf_counter() - self._began
        rate = self.steps * self._examples_per_step / seconds
        figures = {"examples_per_second": rate, "input_wait_share": self._waited / seconds}
        self._restart()
        return figures


class Profiler(contextlib.ExitStack):
    """Traces the next `steps` steps, for TensorBoard and Perfetto."""

    def __init__(self, run: RunFolder, steps: int) -> None:
        super().__init__()
        self._folder = run.tensorboard
        self._steps = steps
        self._taken = 0

    def step(self, number: int) -> contextlib.AbstractContextManager[Any]:
        if self._steps and not self._taken:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # Tracing Python's calls would slow the loop that it measures.
            self.callback(logger.info, "The profile is in %s", self._folder / "plugins" / "profile")
            self.enter_context(jax.profiler.trace(str(self._folder), profiler_options=options))
        self._taken += 1
        return jax.profiler.StepTraceAnnotation("train", step_num=number)

    def end_after(self, results: Any) -> None:
        """If that was the last step to trace."""
        if self._taken == self._steps:
            jax.block_until_ready(results)
            self.close()
