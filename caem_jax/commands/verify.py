"""The `verify` command."""

import logging
from typing import Any

from caem_jax.commands import process
from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.errors import CheckFailed

logger = logging.getLogger(__name__)


def define(parser: Parser) -> None:
    parser.switch("small", "Check one network and one encoder, and shrink the demo and the benchmarks.")
    parser.json()


def run(args: Arguments) -> None:
    process.start_jax(trains=True)
    import jax

    from caem_jax import devices
    from caem_jax.profiling import verification

    devices.warn_of_idle_gpu()
    checks = []
    for check in verification.run_checks(args.flags.small):
        logger.info("%s: %s (%s)", "Passed" if check.passed else "FAILED", check.name, check.found)
        checks.append(check._asdict())
    result = {
        "devices": devices.describe_devices(),
        "jax": jax.__version__,
        "small": args.flags.small,
        "checks": checks,
        "benchmarks": list(verification.run_benchmarks(args.flags.small)),
    }
    args.show(result, _as_markdown)
    if failed := [check["name"] for check in checks if not check["passed"]]:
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
