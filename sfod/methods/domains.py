"""The data of a run."""

from collections.abc import Sequence
from dataclasses import dataclass

from detectron2.config import CfgNode

from sfod.data.catalog import open_dataset
from sfod.data.classes import Labels
from sfod.data.loader import LabeledLoader, Loader, open_target
from sfod.data.validation import check_labels
from sfod.errors import SfodError
from sfod.modeling.build import adapter_for


def open_labels(cfg: CfgNode, name: str, classes: Sequence[str], split: str = "val") -> Labels:
    """A labelled data set in the model's classes, checked against its images."""
    task = adapter_for(cfg).task
    dataset = open_dataset(name, task, cfg.SFOD.DATASETS, split)
    if dataset.task != task:
        raise SfodError(f"{name} is labelled for {dataset.task}, but the model does {task}.")
    labels = Labels(dataset, classes, cfg.SFOD.CLASS_MAP)
    check_labels(dataset, labels.frames, need_images=split == "val")
    if split == "val":
        labels.require_objects()
    return labels


@dataclass
class Domains:
    """The labelled source, the unlabelled target, or both. The target has only file names."""

    source: LabeledLoader | None
    target: Loader | None
    classes: Sequence[str] = ()

    @classmethod
    def open(cls, cfg: CfgNode, classes: Sequence[str]) -> "Domains":
        """`DATASETS.TRAIN` and `SFOD.TARGET`."""
        if not cfg.DATASETS.TRAIN and not cfg.SFOD.TARGET:
            raise SfodError(
                "Nothing to train on. Name unlabelled images in SFOD.TARGET, or labelled ones in "
                "DATASETS.TRAIN."
            )
        labeled = [open_labels(cfg, name, classes, "train") for name in cfg.DATASETS.TRAIN]
        if len(labeled) == 1:  # among several, one may hold background only
            labeled[0].require_objects()
        return cls(
            LabeledLoader(cfg, labeled) if labeled else None,
            open_target(cfg) if cfg.SFOD.TARGET else None,
            classes,
        )

    @property
    def loaders(self) -> list[Loader]:
        """Those that the run has, source first."""
        return [loader for loader in (self.source, self.target) if loader is not None]

    @property
    def deployed(self) -> Loader:
        """The domain that the result is for: the target if there is one."""
        return self.loaders[-1]

    @property
    def skipped(self) -> list[str]:
        """The unreadable images that this process has passed over."""
        return sorted(file for loader in self.loaders for file in loader.skipped.copy())
