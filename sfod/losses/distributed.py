"""Reductions that keep running state identical in every process. With one process, no-ops."""

import torch
import torch.distributed as dist
from torch import Tensor


def all_sum(x: Tensor) -> Tensor:
    """The sum of `x` over processes, without gradient."""
    total = x.detach().clone()
    if dist.is_initialized():
        dist.all_reduce(total)
    return total


def all_mean(x: Tensor) -> Tensor:
    """The mean of `x` over processes, without gradient."""
    return all_sum(x) / (dist.get_world_size() if dist.is_initialized() else 1)


def all_cat(x: Tensor) -> Tensor:
    """Every process's rows [N_i, ...] joined in rank order, without gradient."""
    if not dist.is_initialized():
        return x.detach()
    rank = dist.get_rank()
    counts = torch.zeros(dist.get_world_size(), dtype=torch.long, device=x.device)
    counts[rank] = len(x)
    sizes = all_sum(counts).tolist()
    joined = x.new_zeros(sum(sizes), *x.shape[1:])
    joined.split(sizes)[rank].copy_(x.detach())
    return all_sum(joined)


def push(queue: Tensor, rows: Tensor) -> None:
    """Put every process's `rows` at the front of `queue` in place, dropping the oldest."""
    queue.copy_(torch.cat([all_cat(rows).to(queue.dtype), queue])[: len(queue)])


def average_in_place(tensors: list[Tensor]) -> None:
    """Replace each tensor by its mean over all processes, in one exchange."""
    mean = all_mean(torch.cat([tensor.flatten() for tensor in tensors]))
    for tensor, part in zip(tensors, mean.split([tensor.numel() for tensor in tensors])):
        tensor.copy_(part.view_as(tensor))
