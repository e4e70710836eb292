"""The commands, once `sfod_cli` has parsed them."""

import errno
import os
import sys
import threading
from importlib.util import find_spec
from typing import Any

from sfod.errors import NO_DETECTRON2, SfodError, printable
from sfod.progress import console


def _is_full_disk(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _report_thread_error(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard writes in a thread. On a full disk, the main thread's next write reports it."""
    if not _is_full_disk(failure.exc_value):
        threading.__excepthook__(failure)


def execute(command: str, options: dict[str, Any]) -> int:
    """Run a parsed command, and return its exit status."""
    if not find_spec("detectron2"):
        print(NO_DETECTRON2, file=sys.stderr)
        return 1

    from sfod.cli.commands import COMMANDS
    from sfod.engine.runtime import keep_freed_memory
    from sfod.engine.trainer import Interrupted

    threading.excepthook = _report_thread_error
    keep_freed_memory()
    try:
        COMMANDS[command](**options)
        return 0
    except (Interrupted, KeyboardInterrupt) as stop:
        console.print(str(stop) or "Stopped.")
        return 130
    except (SfodError, OSError) as error:
        message = printable(str(error))
        if _is_full_disk(error):
            message = "No space left for the output. Free some; a run then continues with --resume."
        rank = f" (process {os.environ['RANK']})" if "RANK" in os.environ else ""
        print(f"sfod{rank}: {message}", file=sys.stderr)
        return 1
