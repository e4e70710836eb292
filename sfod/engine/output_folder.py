"""A command's output folder: one writer at a time, and its log."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from detectron2.utils import comm
from filelock import FileLock, Timeout

from sfod.errors import SfodError, printable
from sfod.files import remove_partials
from sfod.progress import console

_LOCK_FILE = ".sfod.lock"
_logger = logging.getLogger("sfod")


class _Terminal(logging.Handler):
    """Prints warnings above the progress bar, and keeps those that no log has received yet."""

    def __init__(self) -> None:
        super().__init__()
        self.backlog: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            console.print(record.getMessage(), style="yellow")
        if not any(isinstance(handler, _LogFile) for handler in _logger.handlers):
            self.backlog.append(record)


class _LogFile(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """Say nothing. On a full disk, the next checkpoint or result stops the command."""


@contextmanager
def reporting() -> Iterator[None]:
    """Around a whole command: show its warnings, and hold its first messages for its log."""
    with ExitStack() as stack:
        if not any(isinstance(handler, _Terminal) for handler in _logger.handlers):
            stack.callback(_logger.setLevel, _logger.level)
            _logger.setLevel(logging.INFO)
            _logger.addHandler(terminal := _Terminal())
            stack.callback(_logger.removeHandler, terminal)
        yield


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SfodError(f"Cannot write to the output folder {folder}: {error.strerror}.") from error


@contextmanager
def logging_to(folder: Path) -> Iterator[None]:
    """Append sfod's messages to `log.txt` in a folder, which is made if need be."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        name = "log.txt" if comm.is_main_process() else f"log.rank{comm.get_rank()}.txt"
        log = _LogFile(folder / name, encoding="utf-8", errors="backslashreplace")
    log.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    with reporting():
        for handler in _logger.handlers:
            while isinstance(handler, _Terminal) and handler.backlog:
                log.handle(handler.backlog.pop(0))
        _logger.addHandler(log)
        try:
            yield
        finally:
            _logger.removeHandler(log)
            with suppress(OSError):
                log.close()


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Keep other sfod commands out of a folder, and delete what a killed one left half written.

    The operating system releases the lock if this process is killed. Folders that are made here
    and stay empty are removed again.
    """
    with ExitStack() as stack:
        if comm.is_main_process():
            made = [path for path in (folder, *folder.parents) if not path.exists()]
            stack.callback(_remove_empty, made)
            with _writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(folder / _LOCK_FILE, timeout=0))
                except Timeout:
                    raise SfodError(
                        f"Another sfod command is writing to {folder}. Wait for it to end, or use "
                        f"another output folder."
                    ) from None
            stack.callback((folder / _LOCK_FILE).unlink, missing_ok=True)
            remove_partials(folder)
        comm.synchronize()
        yield


def _remove_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
