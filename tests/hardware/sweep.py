"""Convolutions, pooling and resampling in the shapes in which libraries have got them wrong."""

import copy

import torch

from detr_yaml.hardware.row_check import prepare_checked
from tests.helpers import built_from

SWEEP = [
    *(f"Conv, [32, {k}, {s}, None, {g}, {d}]" for g in (1, 4, 32) for k, s, d in ((3, 1, 7), (5, 2, 2), (7, 1, 5))),
    *(f"DWConv, [32, {k}]" for k in (7, 13, 31, [1, 11])),
    *(f"nn.ConvTranspose2d, [32, {k}, 2, 1, 0, {g}, true, {d}]" for g in (1, 32) for k, d in ((4, 1), (3, 3))),
    *(f"nn.{pool}Pool2d, [{geometry}]" for pool in ("Max", "Avg") for geometry in ("3, 2, 1", "5, 1, 2")),
    *(f"nn.Upsample, [None, 2, {mode}]" for mode in ("nearest", "bilinear", "bicubic")),
    "nn.AdaptiveAvgPool2d, [3]",
    "nn.PixelUnshuffle, [2]",
]


def assert_gradients_are_right(row, hardware):
    """Once the row has been checked, against the CPU's in fp32."""
    graph = built_from(f"imgsz: 40\nbackbone: [[-1, 1, nn.Conv2d, [32, 1]], [-1, 1, {row}]]").train()
    plain, images = copy.deepcopy(graph), torch.randn(4, 3, 40, 40).bfloat16().float()
    prepare_checked(graph, hardware)
    with hardware.autocast():
        output = graph(images.to(hardware.device, memory_format=torch.channels_last)).cpu()
    expected, upstream = plain(images), torch.randn(output.shape)
    for each in (output, expected):
        (each * upstream).sum().backward()
    for found, wanted in zip(graph.parameters(), plain.parameters()):
        if wanted.dim() > 1:  # a bias before a batch norm has no gradient but rounding
            tolerance = 0.2 if "Max" in row else 0.05  # rounding makes ties, which send a gradient elsewhere
            assert (found.grad.cpu() - wanted.grad).norm() < tolerance * wanted.grad.norm()
