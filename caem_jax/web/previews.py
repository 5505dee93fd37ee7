"""Makes previews in the background, so that no request waits minutes for one."""

import concurrent.futures
import threading
from collections.abc import Callable

from caem_jax import files


class Previews:
    def __init__(self, make: Callable[[str], files.Path]) -> None:
        self._make, self._lock = make, threading.Lock()
        self._jobs: dict[str, concurrent.futures.Future[files.Path]] = {}

    def wait_for(self, video: str, seconds: float) -> files.Path | None:
        """The file to play, or None if it is still being made after so long."""
        with self._lock:
            if (job := self._jobs.get(video)) is None:
                job = self._jobs[video] = concurrent.futures.Future()
                # Not an executor: its threads would keep the process alive until a long video is done.
                threading.Thread(target=self._run, args=(video, job), name="preview", daemon=True).start()
        if not concurrent.futures.wait([job], seconds).done:
            return None
        with self._lock:
            self._jobs.pop(video, None)
        return job.result()

    def _run(self, video: str, job: concurrent.futures.Future[files.Path]) -> None:
        try:
            job.set_result(self._make(video))
        except Exception as error:
            job.set_exception(error)
