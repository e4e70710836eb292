"""The error that commands print without a traceback."""

import difflib
import re
from collections.abc import Iterable

NO_DETECTRON2 = """sfod needs detectron2, which its makers do not publish on PyPI. Install one of:
  conda install -c conda-forge detectron2
  pip install --no-build-isolation git+https://github.com/facebookresearch/detectron2.git"""


class SfodError(Exception):
    """A problem that the user can fix. The message names the cause and what to do."""

    def __str__(self) -> str:
        return printable(super().__str__())


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a name cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence offering the known names closest to a mistyped one, or all of them."""
    names = sorted(known)
    close = difflib.get_close_matches(name, names, n=3)
    return f"Did you mean {' or '.join(close)}?" if close else f"Known: {', '.join(names)}."


def some(items: Iterable[object], most: int = 5) -> str:
    """The first few items, and how many were left out."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
