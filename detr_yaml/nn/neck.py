"""Parts for necks, from papers."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_yaml.nn.constants import shape_constant
from detr_yaml.nn.conv import Conv


class ScaleSequence(nn.Module):
    """The maximum over levels, at the first one's size, after a 1x1 that they share (Kang et al., 2024)."""

    def __init__(self, in_channels: list[int], c2: int) -> None:
        super().__init__()
        keeps_first = in_channels[0] == c2
        self.project = nn.ModuleList(
            nn.Identity() if keeps_first and not level else Conv(width, c2) for level, width in enumerate(in_channels)
        )
        # The paper's 3-D convolution and norm are 1x1x1, so the levels can go along the batch.
        self.conv, self.bn, self.act = nn.Conv2d(c2, c2, 1), nn.BatchNorm2d(c2), nn.LeakyReLU(0.1)

    def forward(self, maps: list[Tensor]) -> Tensor:
        levels = torch.cat([F.interpolate(project(x), maps[0].shape[2:]) for project, x in zip(self.project, maps)])
        return self.act(self.bn(self.conv(levels))).unflatten(0, (len(maps), -1)).amax(0)


@shape_constant
def _fourier_basis(device: torch.device, size: int) -> Tensor:
    """(2, size, size): the cosines and the sines."""
    steps = torch.arange(size, device=device)
    angles = (steps[:, None] * steps % size) * (2 * math.pi / size)
    return torch.stack([angles.cos(), angles.sin()])


def _fourier(real: Tensor, imaginary: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    """Over the last two axes, with no division by their size. As products, since runtimes lack complex numbers."""
    for _ in range(2):
        cos, sin = _fourier_basis(real, real.shape[3]).unbind()
        real, imaginary = (real @ cos - sign * (imaginary @ sin)).mT, (imaginary @ cos + sign * (real @ sin)).mT
    return real, imaginary


class OmniKernel(nn.Module):
    """Depthwise kernels that are points, strips and huge squares, beside gates on the spectrum (Cui et al., 2024)."""

    def __init__(self, c1: int, size: int = 31) -> None:
        super().__init__()
        self.in_conv, self.out_conv = nn.Conv2d(c1, c1, 1), nn.Conv2d(c1, c1, 1)
        self.kernels = nn.ModuleList(
            nn.Conv2d(c1, c1, (height, width), padding=(height // 2, width // 2), groups=c1)
            for height in (1, size)
            for width in (1, size)
        )
        self.spectrum_gate, self.channel_gate = nn.Conv2d(c1, c1, 1), nn.Conv2d(c1, c1, 1)
        self.filter, self.signal = nn.Conv2d(c1, c1, 1), nn.Conv2d(c1, c1, 1)
        self.alpha, self.beta = nn.Parameter(torch.zeros(c1)), nn.Parameter(torch.ones(c1))

    def _filtered(self, x: Tensor) -> Tensor:
        weights, signal = self.filter(x).float(), self.signal(x).float()
        with torch.autocast(x.device.type, enabled=False):
            real, imaginary = _fourier(signal, torch.zeros_like(signal), -1)
            weights = weights / (x.shape[2] * x.shape[3])
            real, imaginary = _fourier(weights * real, weights * imaginary, 1)
            return (real.square() + imaginary.square() + 1e-12).sqrt()

    def forward(self, x: Tensor) -> Tensor:
        y = F.gelu(self.in_conv(x))
        # One factor on a channel's whole spectrum is that factor on the channel.
        gated = (self.spectrum_gate(y.mean((2, 3), keepdim=True)) * y).abs()
        gated = self.channel_gate(gated.mean((2, 3), keepdim=True)) * gated
        gated = self._filtered(gated) * self.alpha[:, None, None] + gated * self.beta[:, None, None]
        return self.out_conv(sum((kernel(y) for kernel in self.kernels), x + gated).relu())
