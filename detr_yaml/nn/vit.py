"""Any of timm's plain vision transformers, as a backbone of stride 16."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_yaml.nn.backbones import Timm
from detr_yaml.nn.constants import kept, shape_constant

STRIDE = 16
Pair = tuple[int, int]  # down, and across


@shape_constant
def _bicubic_weights(device: torch.device, source: int, target: int) -> Tensor:
    """(target, source): antialiased resizing as a matrix, whose gradient is repeatable and which every runtime has."""
    scale = source / target
    centres = (torch.arange(target, device=device)[:, None] + 0.5) * scale
    x = ((torch.arange(source, device=device) + 0.5 - centres) / max(scale, 1.0)).abs()
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2)
    return weights / weights.sum(1, keepdim=True)


@shape_constant
def _windows(device: torch.device, grid: Pair, counts: Pair) -> Tensor:
    """(windows, h w): the cells of equal windows that cover a grid. Where a side does not divide, they overlap."""
    axes = []
    for side, count in zip(grid, counts):
        size = math.ceil(side / count)
        starts = (torch.arange(count, device=device) * size).clamp(max=side - size)
        axes.append(starts[:, None] + torch.arange(size, device=device))
    rows, columns = axes
    return (rows[:, None, :, None] * grid[1] + columns[None, :, None, :]).flatten(2).flatten(0, 1)


@shape_constant
def _indices_in_windows(device: torch.device, grid: Pair, counts: Pair) -> Tensor:
    """(height * width,): where each cell is among the windows' cells, laid end to end."""
    axes = []
    for side, count in zip(grid, counts):
        size, cells = math.ceil(side / count), torch.arange(side, device=device)
        axes.append((cells // size, cells - (cells // size * size).clamp(max=side - size), size))
    (row_window, row, tall), (column_window, column, wide) = axes
    return (((row_window[:, None] * counts[1] + column_window) * tall + row[:, None]) * wide + column).flatten()


class ViT(Timm):
    """The outputs of the blocks in `taps` (from 0), side by side in one map. Later blocks are dropped.

    With `window`, attention stays within squares of at most that many cells, in all blocks but the tapped ones.
    With `split`, the map is cut into `split` x `split` windows that each keep their own class token, as RF-DETR's is,
    and only `global_blocks` attend across them. `patch`, `grid` and `ffn_width` resize its patches, positions and MLPs.
    With `layers`, only that many blocks are kept, and a later tap reads the last of them.
    The first `frozen` blocks are not trained, and each other learns at `layer_decay` times the rate of the next.
    """

    default_backbone_lr = 0.03  # its features are general, and a new head's rate would undo them
    keeps_first_blocks = True  # in a warm start: each block's taps and windows go by its place

    def __init__(
        self,
        in_channels: int,
        name: str = "vit_small_patch14_dinov2",
        taps: Sequence[int] = (-1,),
        *,
        window: int = 0,
        split: int = 1,
        global_blocks: Sequence[int] = (),
        patch: int = 0,
        grid: int = 0,
        ffn_width: int = 0,
        layers: int = 0,
        frozen: int = 0,
        layer_decay: float = 0.8,
        pretrained: bool = False,
    ) -> None:
        refusal = f"{name} is not a plain vision transformer; as the first row, write its name as the module"
        if bool(patch) != bool(grid) or min(patch, grid) < 0:
            raise ValueError("give both patch and grid, or neither")
        settings: dict[str, Any] = {"features_only": False, "num_classes": 0, "dynamic_img_size": True}
        settings |= {"patch_size": patch, "img_size": patch * grid} if patch else {}
        try:
            super().__init__(name, in_channels, pretrained, **settings)
        except TypeError:  # only those take `dynamic_img_size`
            raise ValueError(refusal) from None
        if not all(hasattr(self.m, part) for part in ("patch_embed", "blocks", "pos_embed", "no_embed_class")):
            raise ValueError(refusal)
        depth = len(self.m.blocks)
        if not taps or not all(-depth <= tap < depth for tap in taps) or min(window, layers, frozen) < 0:
            raise ValueError(f"taps must be blocks from 0 to {depth - 1}, and window, layers and frozen at least 0")
        self.taps = sorted(min(tap % depth, (layers or depth) - 1) for tap in taps)
        self.window, self.layer_decay = window, layer_decay
        if split < 1 or (split > 1 and (window or getattr(self.m, "rope", None))):
            raise ValueError("split must be at least 1, and above that takes neither `window` nor rotary positions")
        self.split, self.global_blocks = split, tuple(global_blocks)
        self._rotations: dict[Hashable, Tensor] = {}
        del self.m.blocks[self.taps[-1] + 1 :]
        if ffn_width:
            self._resize_mlps(ffn_width)
        for unused in ("attn_pool", "fc_norm"):
            setattr(self.m, unused, None)
        for key, parameter in self.m.named_parameters():
            if frozen and self._layer_of(key) <= min(frozen, len(self.m.blocks)):
                parameter.requires_grad_(False)

    def _resize_mlps(self, width: int) -> None:
        from timm.layers import Mlp

        for mlp in (block.mlp for block in self.m.blocks):
            if type(mlp) is not Mlp or not isinstance(mlp.norm, nn.Identity):
                raise ValueError(f"ffn_width applies to plain MLPs, which {self.name} does not have")
            if mlp.fc1.out_features != width:
                if self.pretrained:
                    raise ValueError("timm has no weights for another ffn_width: give the file's `pretrained:` instead")
                mlp.fc1, mlp.fc2 = nn.Linear(mlp.fc1.in_features, width), nn.Linear(width, mlp.fc2.out_features)

    def _layer_of(self, key: str) -> int:
        """0 for the embeddings, and then 1 for each block. The closing norm goes with the last."""
        part, _, rest = key.partition(".")
        if part == "blocks":
            return int(rest.partition(".")[0]) + 1
        return len(self.m.blocks) if part == "norm" else 0

    def lr_scales(self) -> dict[str, float]:
        depth = len(self.m.blocks)
        return {f"m.{key}": self.layer_decay ** (depth - self._layer_of(key)) for key, _ in self.m.named_parameters()}

    def no_weight_decay(self) -> set[str]:
        return {f"m.{key}" for key in self.m.no_weight_decay()}

    def inherit(self, tensors: dict[str, Tensor], index_map: Any) -> dict[str, Tensor]:
        """Patches and positions of another size are resampled."""
        from timm.layers import resample_abs_pos_embed, resample_patch_embed

        tensors, embed = super().inherit(tensors, index_map), self.m.patch_embed
        kernel, table = tensors.get("m.patch_embed.proj.weight"), tensors.get("m.pos_embed")
        if kernel is not None and kernel.shape[2:] != embed.patch_size:
            tensors["m.patch_embed.proj.weight"] = resample_patch_embed(kernel.float(), list(embed.patch_size))
        if table is not None and self.m.pos_embed is not None and table.shape != self.m.pos_embed.shape:
            leading = self.m.pos_embed.shape[1] - math.prod(embed.grid_size)
            if math.sqrt(max(table.shape[1] - leading, 0)).is_integer():
                tensors["m.pos_embed"] = resample_abs_pos_embed(table, list(embed.grid_size), num_prefix_tokens=leading)
        return tensors

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        """(B, C, H, W) -> (B, len(taps) * width, H / 16, W / 16)."""
        grid = (-(-x.shape[2] // STRIDE), -(-x.shape[3] // STRIDE))
        size = [cells * patch for cells, patch in zip(grid, self.m.patch_embed.patch_size)]
        x = (x - self.input_mean) / self.input_std
        if size != list(x.shape[2:]):  # DINOv2's patches of 14 then stand for 16 pixels
            x = F.interpolate(x, size, mode="bilinear")
        tokens = self.m.norm_pre(self._placed(self.m.patch_embed(x).flatten(1, 2), grid))
        tapped = self._tap_windows(tokens, grid) if self.split > 1 else self._tap(tokens, grid)
        return torch.cat([self.m.norm(cells) for cells in tapped], 2).unflatten(1, grid).permute(0, 3, 1, 2)

    def _tap(self, tokens: Tensor, grid: Pair) -> Iterator[Tensor]:
        """(B, cells, C) after each tapped block."""
        rope = self._rope(tokens, grid) if getattr(self.m, "rope", None) else None
        for number, block in enumerate(self.m.blocks):
            own_rope = rope[number] if rope is not None and getattr(self.m, "rope_mixed", False) else rope
            if number not in self.taps and 0 < self.window < max(grid):
                tokens = self._in_windows(block, tokens, own_rope, grid)
            else:
                tokens = _run(block, tokens, own_rope)
            for _ in range(self.taps.count(number)):
                yield tokens[:, self.m.num_prefix_tokens :]

    def _tap_windows(self, tokens: Tensor, grid: Pair) -> Iterator[Tensor]:
        """As `_tap`, for a map that is split."""
        counts = (self.split, self.split)
        windows = self._cut(tokens, grid, counts)
        for number, block in enumerate(self.m.blocks):
            sequences = windows.flatten(1, 2) if number in self.global_blocks else windows.flatten(0, 1)
            windows = block(sequences).view_as(windows)
            for _ in range(self.taps.count(number)):
                yield self._cells(windows, grid, counts)

    def _rope(self, like: Tensor, grid: Pair) -> Tensor:
        """timm builds the rotations on the host, which no captured step may do, so fixed ones are built only once."""
        rope = self.m.rope
        if list(rope.parameters()) or (rope.training and getattr(rope, "aug_active", False)):
            return rope.get_embed(shape=grid)
        return kept(self._rotations, like, grid, lambda: rope.get_embed(shape=grid))

    def _placed(self, patches: Tensor, grid: Pair) -> Tensor:
        """(B, cells, C) -> with the class and register tokens before them, and the position embedding added."""
        m = self.m
        leading = [token for token in (m.cls_token, getattr(m, "dist_token", None), m.reg_token) if token is not None]
        prefix = torch.cat(leading, 1) if leading else patches.new_zeros(1, 0, patches.shape[2])
        if m.pos_embed is not None:
            own = 0 if m.no_embed_class else prefix.shape[1]
            prefix = prefix + m.pos_embed[:, :own] if own else prefix
            table = m.pos_embed[0, own:].unflatten(0, m.patch_embed.grid_size)  # (h, w, C)
            rows, columns = (_bicubic_weights(table, old, new) for old, new in zip(table.shape, grid))
            patches = patches + (columns @ (rows @ table.flatten(1)).unflatten(1, table.shape[1:])).flatten(0, 1)
        return torch.cat([prefix.expand(patches.shape[0], -1, -1), patches], 1)

    def _in_windows(self, block: nn.Module, tokens: Tensor, rope: Tensor | None, grid: Pair) -> Tensor:
        """Each window gets a copy of the leading tokens, and the copies are averaged afterwards."""
        counts = (math.ceil(grid[0] / self.window), math.ceil(grid[1] / self.window))
        windows = self._cut(tokens, grid, counts)
        # Rotary positions are relative, so the first window's serve for all.
        rope = None if rope is None else rope[..., _windows(tokens, grid, counts)[0], :]
        windows = _run(block, windows.flatten(0, 1), rope).view_as(windows)
        return torch.cat([windows[:, :, : self.m.num_prefix_tokens].mean(1), self._cells(windows, grid, counts)], 1)

    def _cut(self, tokens: Tensor, grid: Pair, counts: Pair) -> Tensor:
        """(B, tokens, C) -> (B, windows, tokens, C), each with a copy of the leading tokens."""
        cells, count = _windows(tokens, grid, counts), self.m.num_prefix_tokens
        return torch.cat([tokens[:, None, :count].expand(-1, len(cells), -1, -1), tokens[:, count:][:, cells]], 2)

    def _cells(self, windows: Tensor, grid: Pair, counts: Pair) -> Tensor:
        """(B, windows, tokens, C) -> (B, cells, C)."""
        return windows[:, :, self.m.num_prefix_tokens :].flatten(1, 2)[:, _indices_in_windows(windows, grid, counts)]


def _run(block: Any, tokens: Tensor, rope: Tensor | None) -> Tensor:
    return block(tokens) if rope is None else block(tokens, rope=rope)
