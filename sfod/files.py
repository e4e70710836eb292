"""Writing and reading whole files."""

import codecs
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import ijson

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


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder whose files move into `path` once all of them are whole."""
    with TemporaryDirectory(".partial", f".{path.name}.{os.getpid()}.", path.parent) as partial:
        yield Path(partial)
        path.mkdir(exist_ok=True)
        for file in Path(partial).iterdir():
            file.replace(path / file.name)


def remove_partials(folder: Path) -> None:
    """Delete what a killed `atomic_write` or `atomic_folder` left half written."""
    for path in folder.glob(".*.[0-9]*.partial"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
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


@contextmanager
def _json_stream(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        if file.read(3) != codecs.BOM_UTF8:
            file.seek(0)
        try:
            yield file
        except ijson.JSONError as error:
            raise SfodError(f"{path} is not valid JSON: {str(error).splitlines()[0]}") from error


def stream_json(path: Path, prefix: str) -> Iterator[Any]:
    """The values at an ijson prefix, such as "images.item", without holding the whole file."""
    with _json_stream(path) as file:
        yield from ijson.items(file, prefix, use_float=True)


def json_layout(path: Path, keys: Collection[str]) -> str | None:
    """The first of a JSON object's keys that is among `keys`, or "list" for a JSON list."""
    with _json_stream(path) as file:
        for prefix, event, value in ijson.parse(file):
            if not prefix and event == "start_array":
                return "list"
            if not prefix and event == "map_key" and value in keys:
                return value
    return None


def cache_folder() -> Path:
    """Where sfod keeps what is slow to compute again. It may be deleted at any time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sfod")
