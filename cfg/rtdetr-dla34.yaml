# R18's neck and decoder on DLA-34. For DLA-46 and up, use DLABottleneck or DLABottleneckX as the block.
extends: rtdetr-r18.yaml
pretrained: timm/dla34.in1k

backbone:
  - [-1, 1, Normalize, []]                                    # 0  ImageNet's mean and deviation
  - [-1, 1, Conv, [16, 7, {act: relu}]]                       # 1
  - [-1, 1, Conv, [16, 3, {act: relu}]]                       # 2
  - [-1, 1, Conv, [32, 3, 2, {act: relu}]]                    # 3  stride 2
  - [-1, 1, Tree, [64, DLABasic, 1]]                          # 4  stride 4
  - [-1, 1, Tree, [128, DLABasic, 2, {level_root: true}]]     # 5  stride 8
  - [-1, 1, Tree, [256, DLABasic, 2, {level_root: true}]]     # 6  stride 16
  - [-1, 1, Tree, [512, DLABasic, 1, {level_root: true}]]     # 7  stride 32
