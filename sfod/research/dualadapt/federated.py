"""DualAdapt's parties (Yao et al., WACV 2022), as processes that exchange no image."""

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import Tensor

from sfod.errors import SfodError
from sfod.methods.base import Method, evaluating
from sfod.methods.domains import Domains
from sfod.modeling import Learner
from sfod.modeling.layers import layers_of
from sfod.registry import METHODS


@METHODS.register("federated")
class Federated(Method):
    """Process 0 is the server, and opens only `DATASETS.TRAIN`. Process i opens only the i-th of
    `SFOD.TARGET`. A single process plays the server and one client.

    Args:
        refit_period: steps between fits of the density models.
    """

    def __init__(self, refit_period: int = 40) -> None:
        super().__init__()
        self.refit_period = refit_period

    @classmethod
    def open_domains(cls, cfg: CfgNode, classes: list[str]) -> Domains:
        world, rank, targets = comm.get_world_size(), comm.get_rank(), cfg.SFOD.TARGET
        if targets and world != len(targets) + 1 and (world, len(targets)) != (1, 1):
            raise SfodError(
                f"DualAdapt needs a process for the server and for each of {len(targets)} "
                f"target(s): --num-gpus {len(targets) + 1}."
            )
        if world == 1:
            return super().open_domains(cfg, classes)
        own = cfg.clone()
        own.defrost()
        own.DATASETS.TRAIN = () if rank else cfg.DATASETS.TRAIN
        own.SFOD.TARGET = targets[rank - 1 : rank] if rank else []
        domains = Domains.open(own, classes)
        for loader in domains.loaders:
            loader.rank, loader.world = 0, 1
        return domains

    def check(self, model: Learner) -> None:
        super().check(model)
        if "local_classifiers" not in layers_of(model.student):
            raise SfodError("The method 'federated' needs SFOD.LAYERS.local_classifiers.")

    def before_step(self, model: Learner, step: int) -> None:
        super().before_step(model, step)
        if step % self.refit_period:
            return
        parties = {0: self.domains.source, max(comm.get_rank(), 1): self.domains.target}
        with evaluating(model):
            features = {
                party: torch.cat([rows.vectors for rows in self.rows(model, False, loader=loader)])
                for party, loader in parties.items()
                if loader is not None
            }
        layers_of(model.student)["local_classifiers"].fit(features)

    def finish(self, model: Learner) -> dict[str, Tensor]:
        """Records nothing, since statistics would be pooled over the parties."""
        return {}
