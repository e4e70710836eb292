"""One optimisation step: precision, accumulation, other processes, clipping, the schedule."""

import logging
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
from sfod.losses.distributed import all_mean, average_in_place
from sfod.losses.needs import Need
from sfod.methods import Method
from sfod.modeling import Learner
from sfod.modeling.fast.precision import precision
from sfod.solver.schedule import lr_multiplier

logger = logging.getLogger(__name__)

_FIRST_LOSS_SCALE = 2.0**12
_CPU_PASS_PIXELS = 2**20  # in a training pass, with each image counted as its short side squared
_WHOLE_BATCH = {Need.TWO_IMAGES, Need.TWO_IMAGES_PER_DOMAIN, Need.DOMAINS}


class Updater:
    """Steps a model. A step whose loss or gradient is not finite changes nothing.

    Attributes:
        damping: a further factor on every rate, lowered after a roll-back.
        parts: into how many a batch is split. It grows if the GPU's memory runs out. A CPU gives no
            such warning, so there the large images of a detector without features are split from
            the start.
        loss_scale: a factor on the loss, so that small gradients survive in float16. It is halved,
            and the pass repeated, whenever it makes a gradient overflow.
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
        self.damping, self.parts = 1.0, cfg.SFOD.ACCUMULATE
        self.loss_scale = _FIRST_LOSS_SCALE if precision(cfg) == "float16" else 1.0
        self.network: Any = model
        if world > 1:
            self.network = DistributedDataParallel(
                model, broadcast_buffers=False, find_unused_parameters=True
            )
        # What a forward pass can change, and a failed step must put back.
        stateful = [model.objective, model.views]
        if model.couples_images:
            stateful.append(model.student)
        self._buffers = [buffer for module in stateful for buffer in module.buffers()]
        if model.device.type == "cpu" and not model.adapter.has_features:
            pixels = max(cfg.INPUT.MIN_SIZE_TRAIN) ** 2 * batch
            for parts in self._finer_splits(batch):
                if pixels > self.parts * _CPU_PASS_PIXELS:
                    self.parts = parts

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
            "loss_scale": self.loss_scale,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        self.model.load_state_dict(state["model"])
        self.method.load_state_dict(state["method"])
        for optimizer, stored in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(stored)
        self.damping = state["damping"]
        self.loss_scale = min(self.loss_scale, state["loss_scale"])

    def skip_idle_parameters(self) -> None:
        """Spare the backward pass through the parameters whose learning rate is 0."""
        idle, trained = [], []
        for group, rate in zip(self._groups, self.rates):
            if rate == 0:
                idle += group["params"]
            else:
                trained += group["params"]
        if trained:  # a backward pass needs some parameter to reach
            for parameter in idle:
                parameter.requires_grad_(False)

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
        numbers, failed = self._gradients(batches)
        if failed:
            return numbers, failed
        for optimizer in self.optimizers:
            optimizer.step()
        if comm.get_world_size() > 1 and model.couples_images:
            average_in_place([b for b in model.student.buffers() if b.is_floating_point()])
        self.method.after_step(model, step)
        return numbers, []

    def _gradients(self, batches: Sequence[list[Input]]) -> tuple[dict[str, float], list[str]]:
        """Compute and clip them, again if memory or float16's range ran out."""
        buffers, random = [buffer.clone() for buffer in self._buffers], torch.get_rng_state()

        def undo() -> None:
            torch.set_rng_state(random)
            for buffer, old in zip(self._buffers, buffers):
                buffer.copy_(old)

        while True:
            try:
                numbers = self._attempt(batches)
            except torch.OutOfMemoryError:
                self._split_further(len(batches[0]))
                undo()
                continue
            failed = [name for name, number in numbers.items() if not math.isfinite(number)]
            if failed:
                undo()
            overflowed = failed == ["gradient_norm"] and self.loss_scale > 1
            if not overflowed:
                return numbers, failed
            self.loss_scale /= 2

    def _attempt(self, batches: Sequence[list[Input]]) -> dict[str, float]:
        """The losses and the gradient's norm, averaged over the processes."""
        self.model.zero_grad()
        values = self._backward(batches)
        values["gradient_norm"] = self._clip()
        return dict(zip(values, all_mean(torch.stack(list(values.values()))).tolist()))

    def _finer_splits(self, images: int) -> list[int]:
        """The larger numbers of `parts` that divide a batch; none if the step needs its images
        together, or if other processes would be left waiting."""
        coupled = (
            self.model.couples_images
            or self.cfg.SFOD.EQUAL_DOMAINS
            or _WHOLE_BATCH & set(self.model.needs)
        )
        if coupled or comm.get_world_size() > 1:
            return []
        return [parts for parts in range(self.parts + 1, images + 1) if images % parts == 0]

    def _split_further(self, images: int) -> None:
        if not (finer := self._finer_splits(images)):
            raise SfodError(
                f"A pass over {images // self.parts} image(s) does not fit into the GPU's memory. "
                f"Raise SFOD.ACCUMULATE, or lower INPUT.MIN_SIZE_TRAIN."
            )
        self.parts = finer[0]
        logger.warning("The GPU's memory ran out, so a batch now goes in %d parts.", self.parts)

    def _backward(self, batches: Sequence[list[Input]]) -> dict[str, Tensor]:
        parts = self.parts
        totals: dict[str, Tensor] = {}
        for part in range(parts):
            waits = part < parts - 1 and self.network is not self.model
            with self.network.no_sync() if waits else nullcontext():
                with self.model.autocast():
                    losses = self.network([x for batch in batches for x in batch[part::parts]])
                total = torch.stack([loss.float() for loss in losses.values()]).sum() / parts
                if not total.requires_grad:
                    raise SfodError("No loss reaches a parameter that SFOD.SCOPE lets train.")
                (total * self.loss_scale).backward()
            for name, loss in losses.items():
                totals[name] = totals.get(name, 0) + loss.detach().float() / parts
        if self.loss_scale > 1:
            gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
            torch._foreach_div_(gradients, self.loss_scale)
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
