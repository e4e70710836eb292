"""Finding out what a model's outputs are called."""

from collections.abc import Sequence

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog

from sfod.checkpoint.weights import Weights
from sfod.data.catalog import open_dataset
from sfod.data.classes import own_classes
from sfod.errors import SfodError, some
from sfod.modeling.build import adapter_for


def class_names(
    cfg: CfgNode, weights: Weights, trained_on: Sequence[str], required: bool
) -> list[str]:
    """From `SFOD.CLASSES`, else the checkpoint, else the training set. Empty if unknown."""
    adapter = adapter_for(cfg)
    count = adapter.num_classes(cfg)
    names = list(cfg.SFOD.CLASSES or weights.classes)
    if not names and trained_on:
        key = "stuff_classes" if adapter.task == "segmentation" else "thing_classes"
        registered = MetadataCatalog.get(trained_on[0]).get(key, ())
        if not registered and not weights.trained and cfg.DATASETS.TRAIN:  # any order will do
            dataset = open_dataset(trained_on[0], adapter.task, cfg.SFOD.DATASETS, "train")
            registered = own_classes(dataset)
        names = list(registered) if len(registered) == count else []
    if adapter.numbers_background and names and len(names) == count - 1:
        names = ["background", *names]
    if names and (len(names) != count or len(set(names)) != count):
        raise SfodError(
            f"The model has {count} classes, so it needs {count} different names, not "
            f"{some(names, 30)}."
        )
    if required and not names:
        raise SfodError(
            f"Labels are matched by class name, and the names of the model's {count} classes are "
            f"not recorded.\nGive them in the order of its outputs: --classes a,b,..."
        )
    return names


def or_numbers(cfg: CfgNode, names: Sequence[str]) -> list[str]:
    """`names`, or the classes' numbers where there are none."""
    return list(names) or [str(index) for index in range(adapter_for(cfg).num_classes(cfg))]
