"""A variant of a built-in. It keeps AIFI's submodule names, and so its pretrained weights. See local_aifi.yaml."""

from torch import Tensor, nn

from detr_yaml.nn import AIFI


class LocalAIFI(AIFI):
    """AIFI after a depthwise convolution, which tells each cell about its neighbours (Chu et al., 2023)."""

    def __init__(self, channels: int, ffn_width: int = 1024, heads: int = 8, kernel: int = 3) -> None:
        super().__init__(channels, ffn_width, heads)
        self.local = nn.Conv2d(channels, channels, kernel, padding=kernel // 2, groups=channels, bias=False)
        nn.init.zeros_(self.local.weight)  # it starts as plain AIFI

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W)."""
        return super().forward(x + self.local(x))
