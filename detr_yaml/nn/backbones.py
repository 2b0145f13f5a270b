"""Whole backbones from other libraries, each as one row. Their weights are fetched only when a command needs them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detr_yaml.utils.errors import import_extra


def _for_channels(values: Sequence[float], channels: int) -> Tensor:
    """(channels, 1, 1). Channels that the values were not measured on take their mean."""
    known = torch.tensor(values, dtype=torch.float32)
    kept = known if len(known) <= channels else known[:0]
    return torch.cat([kept, known.mean().repeat(channels - len(kept))]).view(-1, 1, 1)


class Normalize(nn.Module):
    """Subtract a mean and divide by a deviation, ImageNet's by default. Padding becomes zero."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        mean: Sequence[float] = (0.485, 0.456, 0.406),
        std: Sequence[float] = (0.229, 0.224, 0.225),
        *,
        in_channels: int = 3,
    ) -> None:
        super().__init__()
        channels = len(mean) if in_channels == 1 else in_channels  # grey is spread over all of them
        self.register_buffer("mean", _for_channels(mean, channels), persistent=False)
        self.register_buffer("std", _for_channels(std, channels), persistent=False)

    def forward(self, x: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        x = (x - self.mean) / self.std
        return x if padding_mask is None else x.masked_fill(padding_mask[:, None], 0)


class Timm(nn.Module):
    """A timm model's feature maps, shallowest first. Its input is normalised as its weights expect."""

    input_mean: Tensor
    input_std: Tensor

    def __init__(
        self, name: str, in_channels: int, pretrained: bool = False, file: str | None = None, **settings: Any
    ) -> None:
        super().__init__()
        self.name, self.pretrained = name, pretrained or bool(file)
        self.settings = {"features_only": True, "in_chans": in_channels, **settings}
        self.settings |= {"pretrained_cfg_overlay": {"file": file}} if file else {}
        self.m = self._create(pretrained=False)
        for module in self.m.modules():
            if hasattr(module, "qkv_bias_separate"):  # else it reads its layer's weight, unseen by hooks on that layer
                module.qkv_bias_separate = True
        self.channels_last = str(getattr(self.m, "output_fmt", "")).endswith("NHWC")
        for statistic in ("mean", "std"):
            self.register_buffer(f"input_{statistic}", _for_channels(self.m.pretrained_cfg[statistic], in_channels))

    def _create(self, pretrained: bool) -> Any:
        timm = import_extra("timm", "timm", f"the backbone {self.name}")
        return timm.create_model(self.name, pretrained=pretrained, **self.settings)

    def fetch_pretrained(self) -> None:
        fetched = self._create(pretrained=True).state_dict()
        self.m.load_state_dict({key: fetched[key] for key in self.m.state_dict()})

    def inherit(self, tensors: dict[str, Tensor], index_map: Any) -> dict[str, Tensor]:
        mean, std = self.input_mean, self.input_std
        if index_map.raw_input:
            mean, std = torch.zeros_like(mean), torch.ones_like(std)
        statistics = {"input_mean": mean, "input_std": std}
        fitting = {key: value for key, value in tensors.items() if key not in statistics or len(value) == len(mean)}
        return statistics | fitting

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = self.m((x - self.input_mean) / self.input_std)
        return [x.permute(0, 3, 1, 2) for x in maps] if self.channels_last else list(maps)


class TorchVision(nn.Module):
    """A torchvision model less its last `truncate` children. With `split`, the image and every child's output."""

    def __init__(
        self,
        c_out: int,
        model: str,
        weights: str | bool | None = "DEFAULT",
        unwrap: bool = True,
        truncate: int = 2,
        split: bool = False,
    ) -> None:
        super().__init__()
        self.name, self.unwrap, self.truncate, self.split = model, unwrap, truncate, split and unwrap
        self.weights = "DEFAULT" if weights is True else weights
        self.pretrained = bool(weights)
        self.m = self._create(None)

    def _create(self, weights: str | bool | None) -> Any:
        from torchvision.models import get_model

        model = get_model(self.name, weights=weights)
        if not self.unwrap:
            model.head = model.heads = nn.Identity()
            return model
        first, *rest = model.children()
        children = [*(first if isinstance(first, nn.Sequential) else [first]), *rest]
        return nn.Sequential(*children[: len(children) - self.truncate])

    def fetch_pretrained(self) -> None:
        self.m.load_state_dict(self._create(self.weights).state_dict())

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        if not self.split:
            return self.m(x)
        maps = [x]
        for child in self.m:
            maps.append(child(maps[-1]))
        return maps
