"""The commands `benchmark` and `verify`."""

from typing import Any

import caem_jax
from caem_jax.commands.arguments import CLUSTER, CONFIG, JSON, Arguments, Flag, command
from caem_jax.commands.process import start_jax
from caem_jax.errors import CheckFailed, aligned


@command(
    "benchmark",
    CONFIG,
    Flag("seeds", "Measure these seeds trained together, as in 0,1,2. Only their number matters.", default="0"),
    JSON,
    *CLUSTER,
)
def benchmark(args: Arguments) -> None:
    """Measures speed and memory here, or compiles for GPUs or TPUs that are not here."""
    if args.flags.topology:
        import jax

        jax.config.update("jax_platforms", "cpu")  # before the config can start a device
    given = args.values(config=args.config(), seeds=args.seeds())
    prints = start_jax(args, trains=True)
    result = caem_jax.benchmark(**given)
    if prints:
        args.show(result, _as_columns)


def _as_columns(result: dict[str, Any]) -> str:
    from caem_jax.config.settings import flatten

    rows = []
    for name, value in flatten(result).items():
        rows.append([name, f"{value:,.{3 if value >= 0.1 else 6}f}" if isinstance(value, float) else str(value)])
    return aligned(rows)


@command("verify", JSON)
def verify(args: Arguments) -> None:
    """Checks that this machine's devices compute, learn and resume, and times them."""
    start_jax(trains=True)
    result = caem_jax.verify(args.flags.small)
    args.show(result, _as_markdown)
    if failed := [check["name"] for check in result["checks"] if not check["passed"]]:
        raise CheckFailed(f"These checks failed: {'; '.join(failed)}. Please report it with the tables above.")


def _table(rows: list[dict[str, Any]]) -> str:
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def _as_markdown(result: dict[str, Any]) -> str:
    checks = [
        {"Check": check["name"], "Result": "passed" if check["passed"] else "FAILED", "Found": check["found"]}
        for check in result["checks"]
    ]
    timings = [
        {
            "Placement": row["placement"],
            "Values": row["dtype"],
            "Products": row["products"],
            "Seeds": row["seeds"],
            "Step": f"{1000 * row['train_step_seconds']:,.1f} ms",
            "Loop, examples/s": f"{row['loop_examples_per_second']:,.0f}",
            "Loop over bare steps": f"{row['loop_examples_per_second'] / row['train_examples_per_second']:.0%}",
            "Host, examples/s": f"{row['host_examples_per_second']:,.0f}",
            "Sent a step": f"{row['host_bytes_per_step'] / 1000:,.0f} kB",
            "Product rate": f"{row['matmul_gflops']:,.0f} GFLOP/s",
        }
        for row in result["benchmarks"]
    ]
    first = result["benchmarks"][0]
    network = f"`{first['config']}`" + (", shrunk by `--small`," if result["small"] else "")
    return "\n\n".join(
        [
            f"On {result['devices']}, with JAX {result['jax']} and made-up data.",
            _table(checks),
            f"Training {network} at batch {first['batch_size']}:",
            _table(timings),
        ]
    )
