"""What several readers share."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sfod.data.images import SUFFIXES, list_files
from sfod.errors import SfodError
from sfod.files import read_text


@contextmanager
def reading(where: object, form: str) -> Iterator[None]:
    """Turn a parser's complaint about malformed labels into an error that names the place."""
    try:
        yield
    except KeyError as error:
        raise SfodError(f"{where} is not valid {form}: {error} is missing.") from error
    except (ValueError, OverflowError, TypeError, IndexError, AttributeError, SyntaxError) as error:
        raise SfodError(f"{where} is not valid {form}: {error}") from error


def text_lines(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each line that is not blank, as its place for messages and its fields."""
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if fields := line.split():
            yield f"Line {number} of {path}", fields


def listed_names(path: Path) -> list[str]:
    """The entries of a file that holds one a line. They may contain spaces."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def images_by_stem(folders: Iterable[Path]) -> dict[str, list[Path]]:
    """The images under the first of the folders that holds any, by name without suffix."""
    found: dict[str, list[Path]] = {}
    for folder in folders:
        for path in list_files(folder, SUFFIXES):
            found.setdefault(path.stem, []).append(path)
        if found:
            break
    return found


def as_id(value: Any) -> str:
    """An id as text. Spreadsheets and pandas write the id 1 as 1.0."""
    whole = str(value).removesuffix(".0")
    return whole if whole.lstrip("-").isdigit() else str(value)


def path_endings(name: str) -> list[str]:
    """A path from any system, and then that path without its first folder, its second, and so on.

    Labelling tools write the paths of their own machine, of which only the end may still hold.
    """
    parts = name.replace("\\", "/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def locate(folder: Path, name: str) -> str:
    """The file under `folder` at the longest of `path_endings(name)`; else where `name` points."""
    paths = [os.path.join(folder, ending) for ending in path_endings(name)]
    return next(filter(os.path.isfile, paths), paths[0]) if len(paths) > 1 else paths[0]


def locate_all(folder: Path, names: list[str], labels: Path) -> list[str]:
    """`locate` for each name in the file `labels`. Different names must be different files."""
    files = [locate(folder, name) for name in names]
    owners: dict[str, str] = {}
    for name, file in zip(names, files):
        if owners.setdefault(file, name) != name:
            raise SfodError(f"{labels} names {owners[file]} and {name}, but only {file} is there.")
    return files


def rename_folder(path: Path, old: str, new: str) -> Path | None:
    """`path` with its last folder named `old` renamed, if it has one."""
    places = [index for index, part in enumerate(path.parts) if part == old]
    return Path(*path.parts[: places[-1]], new, *path.parts[places[-1] + 1 :]) if places else None
