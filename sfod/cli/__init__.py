"""The `sfod` command."""

import logging
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from sfod.cli.parser import build_parsers
from sfod.errors import NO_DETECTRON2, SfodError
from sfod.progress import console


class _Warnings(logging.Handler):
    """Prints warnings above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(record.getMessage(), style="yellow")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns the exit status: 1 for a problem named on stderr, 130 if stopped."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser, commands = build_parsers()
    if not argv or argv[0] not in commands:
        parser.parse_args(argv or ["--help"])
    options = vars(commands[argv[0]].parse_intermixed_args(argv[1:]))
    if not find_spec("detectron2"):
        print(NO_DETECTRON2, file=sys.stderr)
        return 1

    from sfod.cli.commands import run
    from sfod.engine.trainer import Interrupted

    logger, handler = logging.getLogger("sfod"), _Warnings(logging.WARNING)
    logger.addHandler(handler)
    try:
        return run(argv, options)
    except (Interrupted, KeyboardInterrupt) as stop:
        console.print(str(stop) or "Stopped.")
        return 130
    except (SfodError, OSError) as error:
        rank = f" (process {os.environ['RANK']})" if "RANK" in os.environ else ""
        print(f"sfod{rank}: {error}", file=sys.stderr)
        return 1
    finally:
        logger.removeHandler(handler)
