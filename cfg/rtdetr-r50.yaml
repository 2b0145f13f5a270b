# RT-DETR-R50, with the row numbers of R18. Its relatives change the variables below.
nc: 80
pretrained: PekingU/rtdetr_r50vd

neck_width: 256
neck_expansion: 1.0
aifi_width: 1024

backbone:
  - [-1, 1, ConvNormLayer, [32, 3, 2, None, False, relu]]  # 0   stride 2
  - [-1, 1, ConvNormLayer, [32, 3, 1, None, False, relu]]  # 1
  - [-1, 1, ConvNormLayer, [64, 3, 1, None, False, relu]]  # 2
  - [-1, 1, nn.MaxPool2d, [3, 2, 1]]                       # 3   stride 4
  - [-1, 1, Blocks, [64, BottleNeck, 3, 2, relu]]          # 4
  - p3: [-1, 1, Blocks, [128, BottleNeck, 4, 3, relu]]     # 5   stride 8
  - p4: [-1, 1, Blocks, [256, BottleNeck, 6, 4, relu]]     # 6   stride 16
  - p5: [-1, 1, Blocks, [512, BottleNeck, 3, 5, relu]]     # 7   stride 32

head:
  - [-1, 1, Conv, [neck_width, {act: false}]]              # 8
  - [-1, 1, AIFI, [aifi_width, 8]]                         # 9
  - [-1, 1, Conv, [neck_width]]                            # 10

  - [-1, 1, nn.Upsample, [None, 2, nearest]]               # 11
  - [p4, 1, Conv, [neck_width, {act: false}]]              # 12
  - [[-2, -1], 1, Concat, [1]]                             # 13
  - [-1, 3, RepC3, [neck_width, neck_expansion]]           # 14
  - [-1, 1, Conv, [neck_width]]                            # 15
  - [-1, 1, nn.Upsample, [None, 2, nearest]]               # 16
  - [p3, 1, Conv, [neck_width, {act: false}]]              # 17
  - [[-2, -1], 1, Concat, [1]]                             # 18
  - [-1, 3, RepC3, [neck_width, neck_expansion]]           # 19  stride 8

  - [-1, 1, Conv, [neck_width, 3, 2]]                      # 20
  - [[-1, 15], 1, Concat, [1]]                             # 21
  - [-1, 3, RepC3, [neck_width, neck_expansion]]           # 22  stride 16
  - [-1, 1, Conv, [neck_width, 3, 2]]                      # 23
  - [[-1, 10], 1, Concat, [1]]                             # 24
  - [-1, 3, RepC3, [neck_width, neck_expansion]]           # 25  stride 32

  - [[19, 22, 25], 1, RTDETRDecoder, [nc, {layers: 6}]]    # 26
