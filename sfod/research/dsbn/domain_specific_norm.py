"""Domain-specific batch norm (Chang et al., CVPR 2019)."""

from typing import Any

from sfod.losses.needs import Need
from sfod.modeling.adapters.batch import Batch
from sfod.registry import LAYERS
from sfod.research.shared.domain_branches import DomainBranches


@LAYERS.register("dsbn")
class DomainSpecificNorm(DomainBranches):
    """DSBN (Chang et al., CVPR 2019): a separate batch norm for each source and for the target."""

    private, needs = True, (Need.LABELS,)

    def __init__(self, model: Any, batch: Batch, live: bool, fresh: bool, domains: int) -> None:
        super().__init__(model, batch, live, fresh, domains + 1)
