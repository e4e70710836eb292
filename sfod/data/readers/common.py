"""What several readers share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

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
    except (ValueError, TypeError, IndexError, AttributeError, SyntaxError) as error:
        raise SfodError(f"{where} is not valid {form}: {error}") from error


def text_lines(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each line that is not blank, as its place for messages and its fields."""
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if fields := line.split():
            yield f"Line {number} of {path}", fields


def images_by_stem(folders: Iterable[Path]) -> dict[str, list[Path]]:
    """The images under the first of the folders that holds any, by name without suffix."""
    found: dict[str, list[Path]] = {}
    for folder in folders:
        for path in list_files(folder, SUFFIXES):
            found.setdefault(path.stem, []).append(path)
        if found:
            break
    return found
