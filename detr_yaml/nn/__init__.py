"""The built-in layers. Each layer imported here can be named in a row. A drop-in may import anything here."""

from torch import nn
from torch.nn import MaxPool2d, Upsample

from detr_yaml.losses.structures import LossSettings, Targets, TrainingOutput
from detr_yaml.nn.backbones import Normalize, TorchVision
from detr_yaml.nn.conv import ADown, ChannelNorm, Conv, ConvNormLayer, DWConv, RepConv, SCDown, SPDConv
from detr_yaml.nn.csp import C3, SPPF, Bottleneck, C2f, C3k2, RepC3, RepELAN, RepNCSPELAN4
from detr_yaml.nn.detr import DETRDecoder, DETREncoder, LearnedPosition, SinePosition
from detr_yaml.nn.dfine import DFINEDecoder
from detr_yaml.nn.dla import IDA, DLABasic, DLABottleneck, DLABottleneckX, Root, Tree
from detr_yaml.nn.gates import ECA, EMA, CoordAtt, SimAM
from detr_yaml.nn.head import Criterion
from detr_yaml.nn.hgnet import HGBlock, HGStem
from detr_yaml.nn.map_attention import AdditiveAttention, CascadedGroupAttention, DeformableAttention, HiLo
from detr_yaml.nn.merge import Add, Channels, Chunk, Concat, Fusion, Index, Multiply, Shuffle
from detr_yaml.nn.neck import OmniKernel, ScaleSequence
from detr_yaml.nn.resnet import BasicBlock, Blocks, BottleNeck, ResNetLayer
from detr_yaml.nn.rfdetr import RFDETRDecoder
from detr_yaml.nn.rtdetr import RTDETRDecoder
from detr_yaml.nn.spatial_attention import C2PSA, CBAM
from detr_yaml.nn.special_conv import DeformConv, DilatedReparam, Haar, PConv, WTConv
from detr_yaml.nn.transformer import AIFI
from detr_yaml.nn.upsample import CARAFE, DySample
from detr_yaml.nn.vit import ViT

__all__ = sorted(name for name, value in globals().items() if isinstance(value, type) and issubclass(value, nn.Module))
