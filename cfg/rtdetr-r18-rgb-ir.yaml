# R18 with a stream for RGB and one for infrared, from images of four channels. Both start from R18's weights.
extends: rtdetr-r18.yaml
ch: 4

backbone:
  - [image, 1, Channels, [[0, 1, 2]]]
  - [-1, 1, ConvNormLayer, [32, 3, 2, None, False, relu]]
  - [-1, 1, ConvNormLayer, [32, 3, 1, None, False, relu]]
  - [-1, 1, ConvNormLayer, [64, 3, 1, None, False, relu]]
  - [-1, 1, nn.MaxPool2d, [3, 2, 1]]
  - [-1, 1, Blocks, [64, BasicBlock, 2, 2, relu]]
  - rgb3: [-1, 1, Blocks, [128, BasicBlock, 2, 3, relu]]
  - rgb4: [-1, 1, Blocks, [256, BasicBlock, 2, 4, relu]]
  - rgb5: [-1, 1, Blocks, [512, BasicBlock, 2, 5, relu]]

  - [image, 1, Channels, [3]]
  - [-1, 1, ConvNormLayer, [32, 3, 2, None, False, relu]]
  - [-1, 1, ConvNormLayer, [32, 3, 1, None, False, relu]]
  - [-1, 1, ConvNormLayer, [64, 3, 1, None, False, relu]]
  - [-1, 1, nn.MaxPool2d, [3, 2, 1]]
  - [-1, 1, Blocks, [64, BasicBlock, 2, 2, relu]]
  - ir3: [-1, 1, Blocks, [128, BasicBlock, 2, 3, relu]]
  - ir4: [-1, 1, Blocks, [256, BasicBlock, 2, 4, relu]]
  - ir5: [-1, 1, Blocks, [512, BasicBlock, 2, 5, relu]]

  # A learned average at each level. R18's head reads the last three rows.
  - [[rgb3, ir3], 1, Fusion, [bifpn]]
  - [[rgb4, ir4], 1, Fusion, [bifpn]]
  - [[rgb5, ir5], 1, Fusion, [bifpn]]
