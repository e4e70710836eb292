"""Users' detectron2 hooks, under sfod's trainer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase, TrainerBase
from detectron2.utils.events import EventStorage

from sfod.engine.updater import Updater
from sfod.errors import SfodError
from sfod.registry import HOOKS, enabled


class HookRunner(TrainerBase):
    """What the hooks of `SFOD.HOOKS` see as `self.trainer`.

    It has `iter`, `start_iter`, `max_iter` and `storage`, and as in `DefaultTrainer` also `cfg`,
    `model` and `optimizer`. Its `state_dict` holds the hooks' states.
    """

    def __init__(self, cfg: CfgNode, updater: Updater) -> None:
        super().__init__()
        self.cfg, self.model, self.optimizer = cfg, updater.model, updater.optimizers[0]
        self.max_iter = cfg.SOLVER.MAX_ITER
        self.register_hooks([_build(cfg, *entry) for entry in enabled(cfg.SFOD.HOOKS).items()])

    @contextmanager
    def training(self, storage: EventStorage, start: int) -> Iterator[None]:
        """Around all the steps from `start` on."""
        self.storage, self.iter, self.start_iter = storage, start, start
        self.before_train()
        try:
            yield
            self.iter = self.max_iter  # how hooks tell a finished run from a failed one
        finally:
            self.after_train()


def _build(cfg: CfgNode, name: str, arguments: dict[str, Any]) -> HookBase:
    hook = HOOKS.build(name, arguments, cfg=cfg)
    if not isinstance(hook, HookBase):
        raise SfodError(f"The hook '{name}' must be a detectron2.engine.HookBase.")
    if getattr(type(hook), "after_backward", None) is not getattr(HookBase, "after_backward", None):
        raise SfodError(f"The hook '{name}' has after_backward, which sfod's trainer never calls.")
    return hook
