"""Source-free domain adaptation for detectron2.

Importing it registers everything. `sfod.losses` also works where detectron2 is not installed.
"""

import warnings
from importlib.util import find_spec

from sfod import losses
from sfod.errors import NO_DETECTRON2, SfodError
from sfod.registry import (
    ADAPTERS,
    BACKBONES,
    DATASETS,
    DISCRIMINATORS,
    HOOKS,
    LABELERS,
    LAYERS,
    LOSSES,
    METHODS,
    TEACHERS,
    VIEWS,
)

if find_spec("detectron2"):
    warnings.filterwarnings("ignore", "`torch.jit.script` is ")  # deprecated; its import calls it
    from sfod import research as research
    from sfod.api import (
        adapt,
        build_train_loader,
        compare,
        evaluate,
        export,
        predict,
        suggest,
        train,
    )
    from sfod.config import add_sfod_config
    from sfod.config import training_config as load_config
    from sfod.engine.online import Online
    from sfod.methods import Method
    from sfod.methods.teachers import Teacher
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            raise ImportError(NO_DETECTRON2)
        raise AttributeError(name)


__all__ = [
    "ADAPTERS",
    "BACKBONES",
    "DATASETS",
    "DISCRIMINATORS",
    "HOOKS",
    "LABELERS",
    "LAYERS",
    "LOSSES",
    "METHODS",
    "TEACHERS",
    "VIEWS",
    "Method",
    "Online",
    "SfodError",
    "Teacher",
    "adapt",
    "add_sfod_config",
    "build_train_loader",
    "compare",
    "evaluate",
    "export",
    "load_config",
    "losses",
    "predict",
    "suggest",
    "train",
]
