"""Processes, the device mesh, where arrays live on it, and how exactly it multiplies."""

import contextlib
import ctypes
import logging
import os
import pathlib
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from caem_jax import files
from caem_jax.batch import Batch, by_view
from caem_jax.errors import CaemError, Stopped, argument

logger = logging.getLogger(__name__)

AXIS = "data"
HEARTBEAT_SECONDS = 30
SECONDS_TO_STOP = 90  # launch/slurm.sh asks for SIGTERM 120 seconds before the time limit.
SMALLEST_SHARDED = 4096


def _default_cache() -> str:
    return str(files.user_cache() / "xla")


def configure_jax() -> None:
    """Process-wide settings for commands. The library alone never changes them."""
    cache = jax.config.values["jax_compilation_cache_dir"]
    if cache != "":  # An empty JAX_COMPILATION_CACHE_DIR turns the cache off.
        jax.config.update("jax_compilation_cache_dir", str(files.absolute(cache or _default_cache())))
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        # JAX only warns if it cannot use its cache. XLA's GPU autotuner, given the same folder, fails.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms:
        jax.config.update("jax_platforms", f"{platforms},cpu")  # TCA draws its numbers there.


def join_cluster(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Joins the named coordinator, or else the Slurm job or TPU pod that JAX finds."""
    options: dict[str, Any] = {"heartbeat_timeout_seconds": HEARTBEAT_SECONDS}
    if coordinator:
        if processes is None or process_id is None or not 0 <= process_id < processes:
            raise CaemError(
                f"{argument('coordinator')} needs {argument('num_processes', 'N')}, and {argument('process_id')} from "
                "0 to N - 1."
            )
        options["cluster_detection_method"] = "deactivate"
        if coordinator.startswith(("127.", "localhost:")):
            options["coordinator_bind_address"] = coordinator
    elif "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        options["local_device_ids"] = slurm_task_gpus(os.environ)
    if jax.config.values["jax_compilation_cache_dir"] == _default_cache():
        # Only the first process writes to the cache. On hosts that do not share it, the others would later compile
        # alone, and on GPUs wait for its share of the autotuning.
        jax.config.update("jax_compilation_cache_dir", None)
    try:
        jax.distributed.initialize(coordinator, processes, process_id, **options)
    except ValueError as error:
        raise CaemError(
            f"No cluster was found ({error}). Outside Slurm and TPU pods, give {argument('coordinator', 'HOST:PORT')}, "
            f"{argument('num_processes')} and {argument('process_id')}."
        ) from error
    _limit_time_to_stop()
    if jax.default_backend() == "cpu":
        _prepare_gloo()


def slurm_task_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Which of the GPUs that this Slurm task sees are its own. JAX would take only number SLURM_LOCALID."""
    visible = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES")
    if not visible or "SLURM_GTIDS" not in environment:
        return None
    seen = len(visible.split(","))
    tasks = len(environment["SLURM_GTIDS"].split(","))
    if seen < tasks or seen < int(environment.get("SLURM_GPUS_ON_NODE", seen)):
        return list(range(seen))  # Slurm has already divided the node's GPUs among its tasks.
    task = int(environment["SLURM_LOCALID"])
    return list(range(task * seen // tasks, (task + 1) * seen // tasks))


def _limit_time_to_stop() -> None:
    """jax.distributed notes a SIGTERM for the next step, which never comes if a collective is stuck.

    Python's handlers cannot run then either, but it still writes each signal's number to a pipe. A thread reads that,
    and calls JAX's handler. faulthandler could chain to it, but crashed on Python 3.13 while it read the stack.
    """
    signalled, pipe = os.pipe()
    os.set_blocking(pipe, False)
    handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    tell_jax = ctypes.CFUNCTYPE(None, ctypes.c_int)(handler_of(signal.SIGTERM) or 0)
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    signal.set_wakeup_fd(pipe, warn_on_full_buffer=False)

    def watch() -> None:
        while os.read(signalled, 1)[0] != signal.SIGTERM:
            pass
        if tell_jax:
            tell_jax(signal.SIGTERM)
        time.sleep(SECONDS_TO_STOP)
        logger.error(
            "Still busy or waiting for another process %d seconds after SIGTERM, so stopping without a save. "
            "Run the same command to resume from the last checkpoint.",
            SECONDS_TO_STOP,
        )
        os._exit(Stopped.exit_status)

    threading.Thread(target=watch, daemon=True).start()


def _prepare_gloo() -> None:
    """Works around two faults of the collectives between CPU processes."""
    if jax.__version_info__ >= (0, 11):
        # A program that JAX 0.12 loads from its cache deadlocks in Gloo's collectives. 0.10's do not.
        jax.config.update("jax_enable_compilation_cache", False)
    # Devices have 30 s to meet at their first collective, and one process may compile for longer. So meet now.
    placement = Placement(jax.device_count())
    ones = put(np.ones(jax.local_device_count(), np.float32), placement.along(0))
    jax.jit(lambda x: x.sum(), out_shardings=placement.replicated)(ones).block_until_ready()


def is_first_process() -> bool:
    return jax.process_index() == 0


def describe_devices() -> str:
    kind = jax.devices()[0].device_kind
    return f"{jax.device_count()} × {kind} in {jax.process_count()} process{'es' * (jax.process_count() > 1)}"


def warn_of_idle_gpu(device_folder: pathlib.Path = pathlib.Path("/dev")) -> None:
    if jax.default_backend() == "cpu" and any(any(device_folder.glob(name)) for name in ("nvidia[0-9]*", "kfd")):
        logger.warning(
            "This machine has a GPU, but JAX runs on the CPU. "
            'Install the cuda extra (pip install ".[cuda]" in a checkout), and check JAX_PLATFORMS.'
        )


class Placement:
    """Where arrays lie: batches are split over all devices, and weights are copied to each, or split too."""

    def __init__(
        self,
        batch_size: int,
        shard_weights: bool = False,
        devices: Sequence[Any] | None = None,
        platform: str | None = None,
    ) -> None:
        """`platform` names another than the devices' own, for a program that is only lowered."""
        # By process, so that each one's share of a batch is contiguous.
        devices = sorted(devices or jax.devices(), key=lambda device: (device.process_index, device.id))
        count = len(devices)
        if batch_size % count:
            raise CaemError(
                f"train.batch_size is {batch_size}, which {count} devices cannot share evenly. The batch is global; "
                f"try {argument('train.batch_size', -(-batch_size // count) * count)}."
            )
        self.mesh = Mesh(np.array(devices), (AXIS,))
        self.platform = platform or devices[0].platform
        self.batch_size = batch_size
        self._shard_weights = shard_weights
        self.replicated = self.along(None)
        own = [place for place, device in enumerate(devices) if device.process_index == jax.process_index()]
        self.share = slice(own[0] * batch_size // count, (own[-1] + 1) * batch_size // count)
        rows = self.along(0)
        views = self.along(1)
        self.batch: Any = Batch(views, rows, by_view(views, rows))  # type: ignore[arg-type]

    def along(self, axis: int | None) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, AXIS))

    def for_weights(self, shapes: Any) -> Any:
        """With `shard_weights`, each large array is split along its longest axis that divides evenly."""

        def place(leaf: jax.ShapeDtypeStruct) -> NamedSharding:
            axes = [axis for axis, size in enumerate(leaf.shape) if size % self.mesh.size == 0]
            if not self._shard_weights or not axes or leaf.size < SMALLEST_SHARDED:
                return self.replicated
            return self.along(max(axes, key=lambda axis: leaf.shape[axis]))

        return jax.tree.map(place, shapes)


def put(local: Any, shardings: Any) -> Any:
    """Global arrays, from this process's share of each. `local` may also be a list of trees that fit `shardings`."""
    if isinstance(local, list) and not isinstance(shardings, list):
        shardings = [shardings] * len(local)
    return jax.make_array_from_process_local_data(jax.tree.broadcast(shardings, local), local)


def with_shardings(shapes: Any, shardings: Any) -> Any:
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        shapes,
        jax.tree.broadcast(shardings, shapes),
    )


def with_leading_axis(shardings: Any) -> Any:
    """The shardings of stacked arrays, whose new first axis is not split."""
    return jax.tree.map(lambda sharding: NamedSharding(sharding.mesh, PartitionSpec(None, *sharding.spec)), shardings)


def memory_limit() -> int | None:
    """The bytes that JAX may use on one accelerator. A CPU has no memory of its own."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def release_free_memory() -> None:
    """glibc keeps what the compiler has freed, half a gigabyte for a large model, unless it is asked to return it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


_FRACTION_BITS = 23
_FORMATS = {7: "bfloat16", 10: "TF32", _FRACTION_BITS: "float32"}
_PROBE_SIZE = 256  # A small product might not go to the matrix unit.


def matmul_precision(precision: str) -> contextlib.AbstractContextManager[None]:
    """For use while tracing. "default" leaves JAX's own setting, such as JAX_DEFAULT_MATMUL_PRECISION, in force."""
    return contextlib.nullcontext() if precision == "default" else jax.default_matmul_precision(precision)


def measure_matmul_format(dtype: str, precision: str) -> str:
    """The format to which this process's first device rounds the operands of a product, found by running one."""
    steps = np.resize(1 + 2.0 ** -np.arange(1, _FRACTION_BITS + 1), (_PROBE_SIZE, _PROBE_SIZE)).astype(np.float32)
    operands = (steps.astype(jnp.dtype(dtype)), np.eye(_PROBE_SIZE, dtype=jnp.dtype(dtype)))
    with matmul_precision(precision):
        result = jax.device_get(jax.jit(jnp.matmul)(*jax.device_put(operands, jax.local_devices()[0])))
    kept_bits = int(np.sum((result == steps)[0, :_FRACTION_BITS]))
    return _FORMATS.get(kept_bits, f"{kept_bits} fraction bits")


def describe_precision(dtype: str, precision: str) -> dict[str, Any]:
    return {"dtype": dtype, "setting": precision, "products": measure_matmul_format(dtype, precision)}
