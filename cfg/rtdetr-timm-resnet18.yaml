# RT-DETR-R18's neck and decoder on a timm backbone. Any timm name works; change `pretrained` with it.
extends: rtdetr-r18.yaml
pretrained: timm/resnet18.a1_in1k  # trained on ImageNet

backbone:
  - [-1, 1, resnet18, [False]]  # its maps take the numbers 0 to 4; the head reads the last three
