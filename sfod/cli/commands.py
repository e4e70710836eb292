"""From parsed options to the function that does the work."""

from collections.abc import Callable
from typing import Any

from sfod import api
from sfod.cli.check import check
from sfod.demo import demo

COMMANDS: dict[str, Callable[..., Any]] = {
    "adapt": api.adapt,
    "evaluate": api.evaluate,
    "predict": api.predict,
    "suggest": api.suggest,
    "export": api.export,
    "train": api.train,
    "compare": api.compare,
    "demo": demo,
    "check": check,
}
