"""3×3 convolutions with up to four times fewer multiplications (Lavin and Gray, 2016).

    output tile = Aᵀ [(G kernel Gᵀ) ⊙ (Bᵀ input tile B)] A

PyTorch has no such float32 kernel for CPUs. On channels-last tensors each transform is a sparse
matrix over rows of channels, which `embedding_bag` applies in one pass, tiling and padding
included. Between them lies one matrix product for each point of a transformed tile. The backward
pass is the same maps, transposed.
"""

from functools import cached_property, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

Table = tuple[Tensor, Tensor, Tensor]  # a sparse matrix: columns, each row's start, and values

_TILES = 512  # at a time, unless one image has more: what stays in the cache


def _matrices(tile: int) -> dict[str, Tensor]:
    """Bᵀ, G and A for tiles of side 2 or 4: polynomial products, interpolated at 0, ±1, ±2, ∞."""
    points = torch.tensor([0.0, 1, -1, 2, -2], dtype=torch.float64)[: tile + 1, None]

    def evaluation(terms: int) -> Tensor:
        return torch.cat([points ** torch.arange(terms), torch.eye(terms)[-1:]])

    return {
        "input": evaluation(tile + 2).inverse().T.round(decimals=12).float(),
        "kernel": evaluation(3).float(),
        "output": evaluation(tile).float(),
    }


class _Transform:
    """From the pixels of images [count, C, height, width] to the points of their tiles."""

    def __init__(self, role: str, tile: int, count: int, height: int, width: int) -> None:
        self.matrix, self.size = _matrices(tile)[role], (count, height, width)
        self.stride, self.padding = 3 if role == "kernel" else tile, int(role == "input")
        self.points = (tile + 2) ** 2

    def _table(self, transposed: bool) -> Table:
        count, height, width = self.size
        both, side = torch.kron(self.matrix, self.matrix), self.matrix.shape[1]
        point, tap = both.nonzero().T
        y = torch.arange(0, height, self.stride)[:, None, None] + (tap // side - self.padding)
        x = torch.arange(0, width, self.stride)[:, None] + (tap % side - self.padding)
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        pixels = (torch.arange(count)[:, None, None, None] * height + y) * width + x
        tiles = torch.arange(pixels[..., 0].numel()).view(*pixels.shape[:3], 1)
        kept = inside.expand_as(pixels).flatten().nonzero()[:, 0]
        # `bmm` reads a tile's points side by side, but writes one point of all tiles at a time.
        places = point * tiles.numel() + tiles if transposed else tiles * self.points + point
        rows, columns, values = (
            part.expand_as(pixels).flatten()[kept] for part in (places, pixels, both[point, tap])
        )
        total = tiles.numel() * self.points
        if transposed:
            columns, order = columns.sort(stable=True)
            rows, columns, values = columns, rows[order], values[order]
            total = count * height * width
        return columns.int(), torch.searchsorted(rows, torch.arange(total), out_int32=True), values

    @cached_property
    def _forth(self) -> Table:
        return self._table(False)

    @cached_property
    def _back(self) -> Table:
        return self._table(True)

    def to_points(self, images: Tensor) -> Tensor:
        """[N, C, H, W] -> [points, tiles, C]."""
        points = _apply(self._forth, images.permute(0, 2, 3, 1))
        return points.unflatten(0, (-1, self.points)).transpose(0, 1)

    def to_images(self, points: Tensor) -> Tensor:
        """[points, tiles, C] -> [N, C, H, W], by the transpose of the map of `to_points`."""
        pixels = _apply(self._back, points)
        return pixels.unflatten(0, self.size).permute(0, 3, 1, 2)


_transform = lru_cache(maxsize=48)(_Transform)  # a few image sizes; their tables take megabytes


def _apply(table: Table, rows: Tensor) -> Tensor:
    columns, starts, values = table
    rows = rows.detach().flatten(0, -2).contiguous()
    return F.embedding_bag(columns, rows, starts, mode="sum", per_sample_weights=values)


def _tiles(x: Tensor, tile: int) -> int:
    return -(-x.shape[2] // tile) * -(-x.shape[3] // tile)


class _Plan:
    """The transforms of one convolution: its kernels', and two for each group of its images."""

    def __init__(self, x: Tensor, weight: Tensor) -> None:
        # Large tiles save more products, but a transformed kernel is then four times its size.
        tile = 4 if 2 * len(x) * _tiles(x, 4) >= len(weight) else 2
        self.kernels = _transform("kernel", tile, len(weight), 3, 3)
        self.everywhere = tile + 3  # the point (1, 1), which adds to each pixel of a tile alike
        size = max(_TILES // _tiles(x, tile), 1)
        self.groups = [
            (
                slice(start, start + size),
                _transform("input", tile, min(size, len(x) - start), *x.shape[2:]),
                _transform("output", tile, min(size, len(x) - start), *x.shape[2:]),
            )
            for start in range(0, len(x), size)
        ]


def _empty(x: Tensor, channels: int) -> Tensor:
    return torch.empty(len(x), channels, *x.shape[2:], memory_format=torch.channels_last)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        plan = _Plan(x, weight)
        kernels, y = plan.kernels.to_points(weight), _empty(x, len(weight))
        for part, inputs, outputs in plan.groups:
            points = torch.bmm(inputs.to_points(x[part]), kernels.mT)
            if bias is not None:
                points[plan.everywhere] += bias
            y[part] = outputs.to_images(points)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        plan = _Plan(x, weight)
        kernels, dx = plan.kernels.to_points(weight), _empty(x, x.shape[1])
        dkernels, dbias = None, dy.new_zeros(len(weight))
        for part, inputs, outputs in plan.groups:
            points = outputs.to_points(dy[part])
            dbias += points[plan.everywhere].sum(dim=0)
            if for_x:
                dx[part] = inputs.to_images(torch.bmm(points, kernels))
            if for_weight:
                more = torch.bmm(points.mT, inputs.to_points(x[part]))
                dkernels = more if dkernels is None else dkernels.add_(more)
        dweight = None if dkernels is None else plan.kernels.to_images(dkernels)
        return dx if for_x else None, dweight, dbias if for_bias else None


def pays(x: Tensor, weight: Tensor) -> bool:
    """Whether it applies, with enough channels and tiles to repay the transforms."""
    fits = x.is_cpu and x.dim() == 4 and weight.shape[2:] == (3, 3)
    return fits and min(weight.shape[:2]) >= 48 and len(x) * _tiles(x, 2) >= 100


def winograd(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`conv2d(x, weight, bias, padding=1)` for float32 [N, C, H, W] on a CPU."""
    return _Winograd.apply(x, weight, bias)
