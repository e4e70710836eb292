"""Reading .pth and .pkl files without running code from them, and writing .pth files."""

import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from sfod.errors import SfodError
from sfod.files import atomic_write

FORMAT_VERSION = 1
NO_CODE = "sfod does not run code from a checkpoint."

_ARRAY_PARTS = {
    "numpy.ndarray",
    "numpy.dtype",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "numpy._core.numeric._frombuffer",
    "collections.OrderedDict",
    "_codecs.encode",
}


def _placeholder(name: str) -> type:
    """Stands in for a class or function that a checkpoint names, such as a trainer's OmegaConf.

    Calling it runs nothing. It gives an empty mapping whose `replaces` is that name.
    """

    class Placeholder:
        def __new__(cls, *arguments: Any) -> Any:
            stand_in: Any = OrderedDict()
            stand_in.replaces = name
            return stand_in

    return Placeholder


class _ArrayUnpickler(pickle.Unpickler):
    """Builds arrays and plain containers, and a placeholder for everything else."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")  # its name since NumPy 2
        if f"{module}.{name}" not in _ARRAY_PARTS:
            return _placeholder(f"{module}.{name}")
        return super().find_class(module, name)


def _load_pth(path: Path) -> Any:
    # Trainers leave NumPy values, such as a best score, beside the weights.
    builders: list[Any] = [np.float32(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
    old_names = [(builder, f"numpy.core.multiarray.{builder.__name__}") for builder in builders]
    dtypes = [type(np.dtype(kind)) for kind in "?bBhHiIlLefd"]
    allowed: list[Any] = [*builders, *old_names, np.ndarray, np.dtype, *dtypes]
    with torch.serialization.safe_globals(allowed):
        zipped = zipfile.is_zipfile(path)
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
        with torch.serialization.safe_globals([(_placeholder(name), name) for name in foreign]):
            return torch.load(path, map_location="cpu", weights_only=True)


def read_file(path: Path) -> Any:
    """The tensors, arrays and plain values in a .pth, .pkl or .safetensors file."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        if path.suffix != ".pkl":
            return _load_pth(path)
        with path.open("rb") as file:
            return _ArrayUnpickler(file, encoding="latin1").load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        lines = str(error).splitlines() or [type(error).__name__]
        cause = next((line for line in lines if "GLOBAL" in line), lines[0]).split(". ")[0]
        raise SfodError(
            f"Cannot load {path}: {cause.strip()}.\nThe file is damaged, or holds more than "
            f"weights; {NO_CODE}"
        ) from error


def save_file(path: Path, content: Mapping[str, Any]) -> None:
    """Write a .pth file whole or not at all."""
    serialized = io.BytesIO()  # torch would report a full disk as "unexpected pos"
    torch.save({"format_version": FORMAT_VERSION, **content}, serialized)
    with atomic_write(path) as file:
        file.write(serialized.getbuffer())
