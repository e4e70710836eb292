"""Writing and reading whole files."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from sfod.errors import SfodError


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` once it is whole. Until then, and on failure, the old stays."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Delete the checkpoints that a killed process left half written."""
    for path in folder.glob(".*.pth.*.partial"):
        path.unlink()


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 atomically."""
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SfodError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error


def read_json(path: Path) -> Any:
    """The content of a JSON file."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise SfodError(f"{path} is not valid JSON: {error}") from error
