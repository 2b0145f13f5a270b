"""The `modules` command: what rows can use, by what it is for."""

import inspect
from collections.abc import Iterable
from pathlib import Path

from detr_yaml.graph import dialect
from detr_yaml.graph.binding import describe
from detr_yaml.graph.registry import Registry
from detr_yaml.nn.protocol import Factory, parameters_of

BY_USE = {
    "Convolutions": "Conv DWConv ConvNormLayer RepConv PConv GhostConv GSConv DilatedReparam WTConv DeformConv",
    "Blocks, for `block` or as parts": "BasicBlock BottleNeck Bottleneck FasterBlock StarBlock GSBottleneck ConvGLU",
    "Backbones and their stages": (
        "Normalize Blocks ResNetLayer HGStem HGBlock Tree Root DLABasic DLABottleneck DLABottleneckX ViT TorchVision"
    ),
    "Gates, to insert anywhere": "CBAM SE ECA CoordAtt EMA SimAM LKA",
    "Attention, and what AIFI.attention takes": (
        "AIFI HiLo DeformableAttention CascadedGroupAttention AdditiveAttention C2PSA"
    ),
    "Fusion blocks, for necks": "RepC3 C2f C3 C3k2 RepNCSPELAN4 RepELAN VoVGSCSP SPPF OmniKernel IDA",
    "Norms": "ChannelNorm",
    "Downsampling": "MaxPool2d SPDConv ADown SCDown HWD Haar",
    "Upsampling": "Upsample DySample CARAFE",
    "Joining and picking": "Concat Add Multiply Fusion ScaleSequence Index Channels Chunk Shuffle",
    "Heads and their parts": (
        "RTDETRDecoder DFINEDecoder RFDETRDecoder DETRDecoder DETREncoder SinePosition LearnedPosition"
    ),
}


def catalogue(imports: Iterable[str] = ()) -> str:
    own, built_in = Registry(map(Path, imports)).imported, Registry()
    groups = {use: {name: built_in.resolve(name) for name in names.split()} for use, names in BY_USE.items()}
    sections = [
        "\n".join([use, *(line for pair in modules.items() for line in _lines(*pair))])
        for use, modules in (groups | {"Imported": own}).items()
        if modules
    ]
    closing = "Also: any class of torch.nn, torchvision or timm by its dotted name, and a timm model as the first row."
    return "\n\n".join([*sections, closing])


def _lines(name: str, factory: Factory) -> list[str]:
    sentences = inspect.cleandoc(factory.__doc__ or "").splitlines()[:1]
    if scaled := [each for each in dialect.scaled_parameters(factory) if each in parameters_of(factory)]:
        sentences.append(f"Width scales {', '.join(scaled)}.")
    if dialect.repeat_parameter(factory):
        sentences.append("`repeats` is its inner count.")
    return [f"  {describe(name, factory)}", *([f"      {' '.join(sentences)}"] if sentences else [])]
