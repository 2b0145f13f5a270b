"""The built-in layers. Those in `__all__` can be named in a row. A drop-in may import anything here."""

from torch.nn import MaxPool2d, Upsample

from detr_yaml.losses.structures import LossSettings as LossSettings
from detr_yaml.losses.structures import Targets as Targets
from detr_yaml.losses.structures import TrainingOutput as TrainingOutput
from detr_yaml.nn.backbones import Normalize, TorchVision
from detr_yaml.nn.conv import ADown, Conv, ConvNormLayer, DWConv, RepConv, SCDown, SPDConv
from detr_yaml.nn.csp import C3, SPPF, Bottleneck, C2f, C3k2, RepC3, RepELAN, RepNCSPELAN4
from detr_yaml.nn.detr import DETRDecoder, DETREncoder, LearnedPosition, SinePosition
from detr_yaml.nn.dfine import DFINEDecoder
from detr_yaml.nn.dla import IDA, DLABasic, DLABottleneck, DLABottleneckX, Root, Tree
from detr_yaml.nn.head import Criterion as Criterion
from detr_yaml.nn.hgnet import HGBlock, HGStem
from detr_yaml.nn.merge import Add, Channels, Concat, Fusion, Index, Multiply
from detr_yaml.nn.resnet import BasicBlock, Blocks, BottleNeck, ResNetLayer
from detr_yaml.nn.rtdetr import RTDETRDecoder
from detr_yaml.nn.spatial_attention import C2PSA, CBAM
from detr_yaml.nn.transformer import AIFI
from detr_yaml.nn.upsample import DySample
from detr_yaml.nn.vit import ViT

__all__ = [
    "AIFI",
    "C2PSA",
    "C3",
    "CBAM",
    "IDA",
    "SPPF",
    "ADown",
    "Add",
    "BasicBlock",
    "Blocks",
    "BottleNeck",
    "Bottleneck",
    "C2f",
    "C3k2",
    "Channels",
    "Concat",
    "Conv",
    "ConvNormLayer",
    "DETRDecoder",
    "DETREncoder",
    "DFINEDecoder",
    "DLABasic",
    "DLABottleneck",
    "DLABottleneckX",
    "DWConv",
    "DySample",
    "Fusion",
    "HGBlock",
    "HGStem",
    "Index",
    "LearnedPosition",
    "MaxPool2d",
    "Multiply",
    "Normalize",
    "RTDETRDecoder",
    "RepC3",
    "RepConv",
    "RepELAN",
    "RepNCSPELAN4",
    "ResNetLayer",
    "Root",
    "SCDown",
    "SPDConv",
    "SinePosition",
    "TorchVision",
    "Tree",
    "Upsample",
    "ViT",
]
