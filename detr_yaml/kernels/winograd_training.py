"""Winograd's convolution with its gradients. Each transform is linear, so its gradient is the transposed matrix."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from detr_yaml.kernels import winograd
from detr_yaml.kernels.winograd import PRODUCTS, SparseMatrix

_FEWEST_TILES = 32  # in a batch: the weights are transformed anew in every step


class _Transforms(NamedTuple):
    """Between cells and values that are laid out as (36, tiles), so that the products are one `bmm`."""

    forth: SparseMatrix
    back: SparseMatrix
    forth_transposed: SparseMatrix
    back_transposed: SparseMatrix


@functools.lru_cache(64)
def _transforms(images: int, width: int, height: int, above: int, below: int) -> _Transforms:
    from scipy import sparse

    def for_each_image(matrix: SparseMatrix, columns: int) -> Any:
        starts = np.append(matrix.starts, len(matrix.values))
        one = sparse.csr_array((matrix.values, matrix.columns, starts), (len(matrix.starts), columns))
        return sparse.block_diag([one] * images, "csr")

    def in_torch(matrix: Any) -> SparseMatrix:
        matrix = matrix.tocsr()
        columns, starts, values = map(torch.from_numpy, (matrix.indices, matrix.indptr[:-1], matrix.data))
        return SparseMatrix(columns.int(), starts.int(), values)

    forth, back = winograd.transforms(width, height, above, below)
    order = np.arange(images * len(forth.starts)).reshape(-1, PRODUCTS).T.flatten()
    matrices = (
        for_each_image(forth, (above + height + below) * width)[order],
        for_each_image(back, len(forth.starts))[:, order],
    )
    return _Transforms(*map(in_torch, matrices), *(in_torch(matrix.T) for matrix in matrices))


def _pieces(x: Tensor, outputs: int) -> Iterator[tuple[tuple[slice, slice], tuple[slice, slice], _Transforms]]:
    """What each reads and writes of a (B, H, W, C) map: several small images, or a band of a large one."""
    batch, height, width, channels = x.shape
    tiles = winograd.tiles_in_a_band(channels, outputs)
    count = max(tiles // winograd.tiles_in(height, width), 1)
    for first in range(0, batch, count):
        images = slice(first, min(first + count, batch))
        for band in winograd.bands(height, width, tiles):
            yield (images, band.read), (images, band.written), _transforms(images.stop - first, width, *band.lines)


def _to_tiles(matrix: SparseMatrix, cells: Tensor) -> Tensor:
    """(B, H, W, C) -> (36, tiles, C)."""
    return matrix.times(cells.flatten(0, 2)).unflatten(0, (PRODUCTS, -1))


class _Convolve(torch.autograd.Function):
    """Maps are (B, H, W, C), and `products` is (36, outputs, C)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, products: Tensor) -> Tensor:
        ctx.save_for_backward(x, products)
        result = x.new_empty(*x.shape[:3], products.shape[1])
        for read, written, transforms in _pieces(x, products.shape[1]):
            multiplied = _to_tiles(transforms.forth, x[read]).bmm(products.mT)
            result[written] = transforms.back.times(multiplied.flatten(0, 1)).view_as(result[written])
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, products), gradient = ctx.saved_tensors, gradient.contiguous()
        to_x = torch.zeros_like(x) if ctx.needs_input_grad[0] else None
        to_products = torch.empty_like(products) if ctx.needs_input_grad[1] else None
        for number, (read, written, transforms) in enumerate(_pieces(x, products.shape[1])):
            to_tiles = _to_tiles(transforms.back_transposed, gradient[written])
            if to_x is not None:
                to_cells = transforms.forth_transposed.times(to_tiles.bmm(products).flatten(0, 1))
                to_x[read].add_(to_cells.view_as(x[read]))
            # The input's tiles are made again, since they take over twice its memory.
            if to_products is not None:
                to_products.baddbmm_(to_tiles.mT, _to_tiles(transforms.forth, x[read]), beta=int(number > 0))
        return to_x, to_products


def suits(conv: nn.Conv2d) -> bool:
    is_wide = conv.in_channels * conv.out_channels >= 2 * winograd.FEWEST_CHANNELS**2
    return winograd.is_plain_3x3(conv) and conv.padding_mode == "zeros" and is_wide


def _repays(x: Tensor) -> bool:
    return x.dim() == 4 and len(x) * winograd.tiles_in(*x.shape[2:]) >= _FEWEST_TILES and min(x.shape[2:]) >= 8


class Conv2d(nn.Conv2d):
    """For one that `suits`."""

    def forward(self, input: Tensor) -> Tensor:
        if not _repays(input) or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        products = winograd.kernel_transform() @ self.weight.permute(2, 3, 0, 1).reshape(9, -1)
        result = _Convolve.apply(input.permute(0, 2, 3, 1).contiguous(), products.view(PRODUCTS, len(self.weight), -1))
        return (result if self.bias is None else result + self.bias).permute(0, 3, 1, 2)
