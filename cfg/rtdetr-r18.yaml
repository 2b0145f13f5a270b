# RT-DETR-R18. Each row is [from, repeats, module, args]; `detr-yaml modules` names the args.
nc: 80  # replaced by the data set's class count
pretrained: PekingU/rtdetr_r18vd  # trained on COCO

backbone:
  - [-1, 1, ConvNormLayer, [32, 3, 2, None, False, relu]]  # 0   stride 2
  - [-1, 1, ConvNormLayer, [32, 3, 1, None, False, relu]]  # 1
  - [-1, 1, ConvNormLayer, [64, 3, 1, None, False, relu]]  # 2
  - [-1, 1, nn.MaxPool2d, [3, 2, 1]]                       # 3   stride 4
  - [-1, 1, Blocks, [64, BasicBlock, 2, 2, relu]]          # 4
  - [-1, 1, Blocks, [128, BasicBlock, 2, 3, relu]]         # 5   stride 8
  - [-1, 1, Blocks, [256, BasicBlock, 2, 4, relu]]         # 6   stride 16
  - [-1, 1, Blocks, [512, BasicBlock, 2, 5, relu]]         # 7   stride 32

head:
  # Attention within the deepest map
  - [-1, 1, Conv, [256, 1, 1, None, 1, 1, False]]          # 8
  - [-1, 1, AIFI, [1024, 8]]                               # 9
  - [-1, 1, Conv, [256, 1, 1]]                             # 10

  # Top-down fusion
  - [-1, 1, nn.Upsample, [None, 2, nearest]]               # 11
  - [6, 1, Conv, [256, 1, 1, None, 1, 1, False]]           # 12
  - [[-2, -1], 1, Concat, [1]]                             # 13
  - [-1, 3, RepC3, [256, 0.5]]                             # 14
  - [-1, 1, Conv, [256, 1, 1]]                             # 15
  - [-1, 1, nn.Upsample, [None, 2, nearest]]               # 16
  - [5, 1, Conv, [256, 1, 1, None, 1, 1, False]]           # 17
  - [[-2, -1], 1, Concat, [1]]                             # 18
  - [-1, 3, RepC3, [256, 0.5]]                             # 19  stride 8

  # Bottom-up fusion
  - [-1, 1, Conv, [256, 3, 2]]                             # 20
  - [[-1, 15], 1, Concat, [1]]                             # 21
  - [-1, 3, RepC3, [256, 0.5]]                             # 22  stride 16
  - [-1, 1, Conv, [256, 3, 2]]                             # 23
  - [[-1, 10], 1, Concat, [1]]                             # 24
  - [-1, 3, RepC3, [256, 0.5]]                             # 25  stride 32

  - [[19, 22, 25], 1, RTDETRDecoder, [nc, 256, 300, 4, 8, 3]]  # 26
