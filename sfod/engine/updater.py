"""One optimisation step: precision, accumulation, other processes, clipping, the schedule."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from sfod.data.loader import Input
from sfod.errors import SfodError
from sfod.losses.distributed import all_mean
from sfod.methods import Method
from sfod.modeling import Learner
from sfod.modeling.layers import layers_of
from sfod.solver.schedule import lr_multiplier


class Updater:
    """Steps a model. A step whose loss or gradient is not finite changes nothing.

    Attributes:
        damping: a further factor on every rate, lowered after a roll-back.
    """

    def __init__(self, cfg: CfgNode, model: Learner, method: Method) -> None:
        self.cfg, self.model, self.method = cfg, model, method
        batch, world = cfg.SOLVER.IMS_PER_BATCH, comm.get_world_size()
        if batch % (world * cfg.SFOD.ACCUMULATE):
            raise SfodError(
                f"SOLVER.IMS_PER_BATCH {batch} does not divide among {world} process(es) × "
                f"SFOD.ACCUMULATE {cfg.SFOD.ACCUMULATE}."
            )
        self.optimizers = method.optimizers(model)
        self.rates = [group["lr"] for group in self._groups]
        self.damping = 1.0
        self.network: Any = model
        if world > 1:
            self.network = DistributedDataParallel(
                model, broadcast_buffers=False, find_unused_parameters=True
            )
        # What a forward pass can change, and a failed step must put back.
        self._tracks = model.batch_statistics or bool(layers_of(model.student))
        stateful = (model.objective, model.views, *([model.student] * self._tracks))
        self._buffers = [buffer for module in stateful for buffer in module.buffers()]

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """Everything that the next step depends on."""
        return {
            "model": self.model.state_dict(),
            "method": self.method.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "damping": self.damping,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        self.model.load_state_dict(state["model"])
        self.method.load_state_dict(state["method"])
        for optimizer, stored in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(stored)
        self.damping = state["damping"]

    def restart(self, damping: float) -> None:
        """Forget the optimisers' momentum, and multiply every learning rate by `damping`."""
        self.damping *= damping
        for optimizer in self.optimizers:
            optimizer.state.clear()

    def __call__(
        self, batches: Sequence[list[Input]], step: int
    ) -> tuple[dict[str, float], list[str]]:
        """Step on one batch from each domain. Returns the losses, and what was not finite."""
        cfg, model = self.cfg, self.model
        # Seeding each step makes it the same after a resume, with no random state to store.
        torch.manual_seed(hash((cfg.SEED, step, comm.get_rank())) % 2**32)
        model.progress = step / max(cfg.SOLVER.MAX_ITER, step + 1)
        self.method.before_step(model, step)
        self.method.relabel(model, batches)
        for group, rate in zip(self._groups, self.rates):
            group["lr"] = (
                rate * self.damping * lr_multiplier(cfg.SOLVER, step) * self.method.rate(step)
            )
        before = [buffer.clone() for buffer in self._buffers]
        model.zero_grad()
        values = self._backward(batches)
        values["gradient_norm"] = self._clip()
        numbers = dict(zip(values, all_mean(torch.stack(list(values.values()))).tolist()))
        failed = [name for name, number in numbers.items() if not math.isfinite(number)]
        if failed:
            for buffer, old in zip(self._buffers, before):
                buffer.copy_(old)
            return numbers, failed
        for optimizer in self.optimizers:
            optimizer.step()
        if comm.get_world_size() > 1 and self._tracks:
            _average([b for b in model.student.buffers() if b.is_floating_point()])
        self.method.after_step(model, step)
        return numbers, []

    def _backward(self, batches: Sequence[list[Input]]) -> dict[str, Tensor]:
        parts = self.cfg.SFOD.ACCUMULATE
        totals: dict[str, Tensor] = {}
        for part in range(parts):
            waits = part < parts - 1 and self.network is not self.model
            with self.network.no_sync() if waits else nullcontext():
                with self.model.autocast():
                    losses = self.network([x for batch in batches for x in batch[part::parts]])
                total = torch.stack([loss.float() for loss in losses.values()]).sum() / parts
                if not total.requires_grad:
                    raise SfodError("No loss reaches a parameter that SFOD.SCOPE lets train.")
                total.backward()
            for name, loss in losses.items():
                totals[name] = totals.get(name, 0) + loss.detach().float() / parts
        return totals

    def _clip(self) -> Tensor:
        """Clip the first optimiser's gradient as a whole. Returns the norm of every gradient."""
        clip, norms = self.cfg.SOLVER.CLIP_GRADIENTS, []
        for index, optimizer in enumerate(self.optimizers):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            gradients = [p.grad for p in parameters if p.grad is not None]
            norms.append(
                torch.nn.utils.get_total_norm(gradients, clip.NORM_TYPE, foreach=True).to(
                    self.model.device
                )
            )
            if clip.ENABLED and index == 0 and clip.CLIP_TYPE == "value":
                torch.nn.utils.clip_grad_value_(parameters, clip.CLIP_VALUE)
            elif clip.ENABLED and index == 0:
                torch.nn.utils.clip_grads_with_norm_(parameters, clip.CLIP_VALUE, norms[0], True)
        return torch.stack(norms).norm()


def _average(tensors: list[Tensor]) -> None:
    """Average over processes, in place and in one exchange."""
    mean = all_mean(torch.cat([tensor.flatten() for tensor in tensors]))
    for tensor, part in zip(tensors, mean.split([tensor.numel() for tensor in tensors])):
        tensor.copy_(part.view_as(tensor))
