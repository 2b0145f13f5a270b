# D-FINE-S: HGNetv2-B0, RT-DETR's neck with lighter blocks, and a decoder that refines distributions.
nc: 80
pretrained: ustc-community/dfine-small-coco  # trained on COCO
depth: 1        # RepVGG blocks in each stage of a RepELAN
expansion: 0.5  # and their width
layers: 3

backbone:
  - [-1, 1, HGStem, [16, 16, scaled_relu]]                              # 0   stride 4
  - [-1, 3, HGBlock, [16, 64, 3, False, False, scaled_relu]]            # 1
  - [-1, 1, DWConv, [64, 3, 2, {act: false}]]                           # 2
  - p3: [-1, 3, HGBlock, [32, 256, 3, False, False, scaled_relu]]       # 3   stride 8
  - [-1, 1, DWConv, [256, 3, 2, {act: false}]]                          # 4
  - [-1, 3, HGBlock, [64, 512, 5, True, False, scaled_relu]]            # 5
  - p4: [-1, 3, HGBlock, [64, 512, 5, True, True, scaled_relu]]         # 6   stride 16
  - [-1, 1, DWConv, [512, 3, 2, {act: false}]]                          # 7
  - p5: [-1, 3, HGBlock, [128, 1024, 5, True, False, scaled_relu]]      # 8   stride 32

head:
  # Attention within the deepest map
  - [p5, 1, Conv, [256, {act: false}]]                                  # 9
  - [-1, 1, AIFI, [1024, 8]]                                            # 10
  - [-1, 1, Conv, [256, {act: false}]]                                  # 11

  # Top-down fusion
  - [-1, 1, nn.Upsample, [None, 2, nearest]]                            # 12
  - [p4, 1, Conv, [256, {act: false}]]                                  # 13
  - [[-2, -1], 1, Concat, [1]]                                          # 14
  - [-1, depth, RepELAN, [256, expansion]]                              # 15
  - [-1, 1, Conv, [256, {act: false}]]                                  # 16
  - [-1, 1, nn.Upsample, [None, 2, nearest]]                            # 17
  - [p3, 1, Conv, [256, {act: false}]]                                  # 18
  - [[-2, -1], 1, Concat, [1]]                                          # 19
  - [-1, depth, RepELAN, [256, expansion]]                              # 20  stride 8

  # Bottom-up fusion
  - [-1, 1, SCDown, [256, 3, 2, {act: false}]]                          # 21
  - [[-1, 16], 1, Concat, [1]]                                          # 22
  - [-1, depth, RepELAN, [256, expansion]]                              # 23  stride 16
  - [-1, 1, SCDown, [256, 3, 2, {act: false}]]                          # 24
  - [[-1, 11], 1, Concat, [1]]                                          # 25
  - [-1, depth, RepELAN, [256, expansion]]                              # 26  stride 32

  - [[20, 23, 26], 1, DFINEDecoder, [nc, 256, 300, [3, 6, 3], 8, layers, {project: false}]]  # 27
