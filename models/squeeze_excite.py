"""An attention as a row (Hu et al., 2018). See squeeze_excite.yaml."""

from torch import Tensor, nn


class SqueezeExcite(nn.Module):
    """Rescale each channel by a gate computed from the means of all."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        self.squeeze = nn.Conv2d(channels, max(channels // reduction, 1), 1)
        self.excite = nn.Conv2d(self.squeeze.out_channels, channels, 1)
        # Twice the sigmoid of zero is one: inserted into a trained model, this starts by changing nothing.
        for parameter in self.excite.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W)."""
        return x * (2 * self.excite(self.squeeze(x.mean((2, 3), keepdim=True)).relu()).sigmoid())
