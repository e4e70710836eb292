"""Running the modules that `SFOD.IMPORTS` names."""

import importlib
import importlib.util
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from sfod.errors import SfodError

logger = logging.getLogger(__name__)


def import_modules(names: Sequence[str]) -> dict[str, ModuleType]:
    """Import modules and .py files, each once. Returns them by name, a file by its stem."""
    return {Path(name).stem if name.endswith(".py") else name: _import(name) for name in names}


def _import(name: str) -> ModuleType:
    path = Path(name).resolve()
    module = f"sfod_import:{path}".replace(".", "_") if name.endswith(".py") else name
    if module in sys.modules:
        return sys.modules[module]
    logger.warning("Importing %s, as SFOD.IMPORTS asks.", name)
    spec = importlib.util.spec_from_file_location(module, path) if path.is_file() else None
    if spec and spec.loader:
        sys.modules[module] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[module])
        return sys.modules[module]
    if name.endswith(".py"):
        raise SfodError(f"SFOD.IMPORTS names {name}, but there is no file at {path}.")
    if "" not in sys.path:
        sys.path.append("")  # the working directory, which a console script leaves out
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise SfodError(f"SFOD.IMPORTS names {name}, which fails: {error}.") from error
