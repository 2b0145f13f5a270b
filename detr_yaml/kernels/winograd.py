"""3x3 convolutions in fp32 on a CPU by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016): 36 products in place of 144.

A channels-last map is a table with a row for each cell. Each transform is then a sparse matrix times that table, which
`embedding_bag` does in one pass, and the 36 products are one grouped 1x1 convolution.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_TILE, _PATCH = 4, 6
PRODUCTS = _PATCH**2
_BAND_VALUES = 2**20  # of transformed tiles at a time, so that they stay in the cache
_TILES_TO_A_WEIGHT = 400  # in a band, for each 128 x 128 of a product's weights, which every band reads anew
_FEWEST_CELLS = 14 * 14
# The transforms are bound by memory, so the faster the products, the more channels it takes to repay them.
FEWEST_CHANNELS = 64 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 32
# These interpolation points round several times less than the usual 0, 1, -1, 2 and -2.
_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)


def _evaluation(terms: int) -> Tensor:
    """(6, terms) in fp64: a polynomial's values at the points, and at infinity."""
    finite = torch.tensor(_POINTS, dtype=torch.float64)[:, None] ** torch.arange(terms)
    return torch.cat([finite, torch.eye(terms, dtype=torch.float64)[-1:]])


class SparseMatrix(NamedTuple):
    columns: Tensor
    starts: Tensor
    values: Tensor

    @classmethod
    def of(cls, columns: Tensor, values: Tensor) -> "SparseMatrix":
        """From (rows, entries) of each. Zeros are left out."""
        kept = values.abs() > 1e-9
        counts = kept.sum(1)
        return cls(columns[kept].int(), (counts.cumsum(0) - counts).int(), values[kept].float())

    def times(self, table: Tensor) -> Tensor:
        return F.embedding_bag(self.columns, table, self.starts, mode="sum", per_sample_weights=self.values)


@functools.lru_cache(64)
def transforms(width: int, height: int, above: int, below: int) -> tuple[SparseMatrix, SparseMatrix]:
    """From a band's cells to each tile's 36 values, and from 36 products back to cells.

    The input has a further line `above` and `below` the band, unless the map ends there. Padding is implied.
    """
    to_input, to_output = _evaluation(_PATCH).inverse().T, _evaluation(_TILE).T
    down, across = (torch.arange(-1, side - 1, _TILE)[:, None] + torch.arange(_PATCH) for side in (height, width))
    rows, columns = above + down[:, None, :, None], across[None, :, None, :]  # (tiles down, tiles across, 6, 6)
    cells = (rows * width + columns).view(-1, 1, PRODUCTS)
    inside = ((rows >= 0) & (rows < above + height + below) & (columns >= 0) & (columns < width)).view(-1, 1, PRODUCTS)
    values = (torch.kron(to_input.contiguous(), to_input.contiguous()) * inside).flatten(0, 1)
    forth = SparseMatrix.of(cells.expand(-1, PRODUCTS, -1).flatten(0, 1), values)

    y, x = torch.arange(height)[:, None], torch.arange(width)
    tiles, indices = (y // _TILE * len(across) + x // _TILE).flatten(), (y % _TILE * _TILE + x % _TILE).flatten()
    values = torch.kron(to_output.contiguous(), to_output.contiguous())[indices]
    return forth, SparseMatrix.of(tiles[:, None] * PRODUCTS + torch.arange(PRODUCTS), values)


def kernel_transform() -> Tensor:
    """(36, 9)."""
    return torch.kron(_evaluation(3), _evaluation(3)).float()


def products_of(conv: nn.Conv2d) -> nn.Conv2d:
    """The grouped 1x1 convolution that stands for a 3x3 one."""
    assert conv.bias is not None
    outputs, inputs = conv.out_channels, conv.in_channels
    products = nn.Conv2d(PRODUCTS * inputs, PRODUCTS * outputs, 1, groups=PRODUCTS, device="meta")
    weight = kernel_transform() @ conv.weight.permute(2, 3, 0, 1).reshape(9, -1)
    flat = torch.linalg.pinv(_evaluation(_TILE).T).sum(1)  # what the output's transform turns into ones
    products.weight = nn.Parameter(weight.view(-1, inputs, 1, 1), requires_grad=False)
    products.bias = nn.Parameter(torch.outer(torch.kron(flat, flat).float(), conv.bias).flatten(), requires_grad=False)
    return products


def is_plain_3x3(conv: nn.Conv2d) -> bool:
    return conv.kernel_size == (3, 3) and conv.stride == conv.padding == conv.dilation == (1, 1) and conv.groups == 1


def suits(conv: nn.Conv2d) -> bool:
    is_wide = min(conv.in_channels, conv.out_channels) >= FEWEST_CHANNELS
    return is_plain_3x3(conv) and conv.bias is not None and is_wide


def repays(x: Tensor) -> bool:
    """On a smaller map, reading four times the weights costs more than the products save."""
    return x.shape[2] * x.shape[3] >= _FEWEST_CELLS and min(x.shape[2:]) >= _PATCH


class Band(NamedTuple):
    """Some lines of a map, which are convolved at once."""

    written: slice
    read: slice  # with the line above and the line below, where there are any

    @property
    def lines(self) -> tuple[int, int, int]:
        """Its own, those above and those below."""
        written, read = self
        return written.stop - written.start, written.start - read.start, read.stop - written.stop


def tiles_in(height: int, width: int) -> int:
    return math.ceil(height / _TILE) * math.ceil(width / _TILE)


def tiles_in_a_band(inputs: int, outputs: int) -> int:
    return max(_BAND_VALUES // (PRODUCTS * max(inputs, outputs)), _TILES_TO_A_WEIGHT * inputs * outputs // 128**2)


def bands(height: int, width: int, tiles: int) -> Iterator[Band]:
    """Of about that many tiles each."""
    lines = _TILE * math.ceil(height / _TILE / math.ceil(tiles_in(height, width) / tiles))
    for top in range(0, height, lines):
        bottom = min(top + lines, height)
        yield Band(slice(top, bottom), slice(max(top - 1, 0), min(bottom + 1, height)))


def convolve(x: Tensor, outputs: int, products: Callable[[Tensor], Tensor], act: Callable[[Tensor], Tensor]) -> Tensor:
    """(B, C, H, W) -> (B, outputs, H, W). `products` runs what `products_of` made; `act` is elementwise."""
    batch, channels, height, width = x.shape
    results = x.new_empty(batch, height, width, outputs)
    for image, result in zip(x.permute(0, 2, 3, 1).contiguous(), results):
        for band in bands(height, width, tiles_in_a_band(channels, outputs)):
            forth, back = transforms(width, *band.lines)
            transformed = forth.times(image[band.read].view(-1, channels))
            multiplied = products(transformed.view(1, -1, 1, PRODUCTS * channels).permute(0, 3, 1, 2))
            cells = back.times(multiplied.permute(0, 2, 3, 1).reshape(-1, outputs))
            result[band.written] = act(cells).view(-1, width, outputs)
    return results.permute(0, 3, 1, 2)
