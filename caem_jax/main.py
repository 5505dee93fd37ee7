"""Entry point: `python -m caem_jax.main [COMMAND] [flags]`, or `caem`."""

import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING

from caem_jax import __version__
from caem_jax.errors import CaemError, Stopped, Terminated

if TYPE_CHECKING:
    from caem_jax.commands.arguments import Command

logger = logging.getLogger("caem_jax")
INTERRUPTED = 130


def commands() -> dict[str, "Command"]:
    from caem_jax.commands import machine, models, scoring, training, videos

    listed = [videos.search, videos.serve, videos.index, training.train, training.check, training.prepare]
    listed += [models.evaluate, models.predict, scoring.score, models.export, models.import_, videos.extract]
    listed += [training.sweep, scoring.report, machine.benchmark, machine.verify]
    return {command.name: command for command in listed}


def _dispatch(argv: list[str]) -> None:
    known = commands()
    if not argv or argv[0] in ("-h", "--help", "help"):
        print("Usage: caem [COMMAND] [flags]. The default is train.\n")
        print("\n".join(f"  {name:<10} {command.summary}" for name, command in known.items()))
        print("\n`caem COMMAND --help` lists its flags, and `caem --version` gives the version.")
        return
    if argv[0] == "--version":
        print(f"caem-jax {__version__}")
        return
    name, *rest = ["train", *argv] if argv[0].startswith("-") else argv
    if name not in known:
        raise CaemError(f"There is no command {name!r}. Choose among {', '.join(known)}.")
    if "--help" in rest or "-h" in rest:
        print(known[name].help(rest))
    else:
        known[name].run(known[name].parse(rest))


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    from caem_jax.commands import process

    words = list(sys.argv[1:] if argv is None else argv)
    with process.messages_to_stderr(verbose="--verbose" in words):
        try:
            with process.signals_unwind():
                _dispatch(words)
        except CaemError as error:
            logger.error("%s", error)
            return error.exit_status
        except BrokenPipeError:
            return 0
        except OSError as error:
            parts = sys.modules.get("caem_jax.config.parts")
            if parts and parts.came_through_users_code(error):
                raise
            logger.error(
                "%s: %s. Check the path, its permissions and the free space.",
                error.filename or "A file",
                error.strerror or error,
            )
            return CaemError.exit_status
        except Terminated:
            logger.error("Stopped by SIGTERM. Run the same command to go on.")
            return Stopped.exit_status
        except KeyboardInterrupt:
            logger.error("Interrupted.")
            return INTERRUPTED
    return 0


def run() -> None:
    # Outside a command there is nothing to unwind, so Ctrl-C ends the process as it does any other.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from caem_jax.commands import process

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A narrow locale must not lose a result.
    try:
        status = main()
    except Exception:
        traceback.print_exc()
        status = 1
    if process.must_leave_at_once(status):
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


if __name__ == "__main__":
    run()
