# D-FINE-N: S's backbone, under a half-width neck and decoder of two levels.
extends: dfine-s.yaml
pretrained: ustc-community/dfine-nano-coco
depth: 2
expansion: 0.34

head:
  - [p5, 1, Conv, [128, {act: false}]]                                  # 9
  - [-1, 1, AIFI, [512, 8]]                                             # 10
  - [-1, 1, Conv, [128, {act: false}]]                                  # 11

  - [-1, 1, nn.Upsample, [None, 2, nearest]]                            # 12
  - [p4, 1, Conv, [128, {act: false}]]                                  # 13
  - [[-2, -1], 1, Concat, [1]]                                          # 14
  - [-1, depth, RepELAN, [128, expansion]]                              # 15  stride 16

  - [-1, 1, SCDown, [128, 3, 2, {act: false}]]                          # 16
  - [[-1, 11], 1, Concat, [1]]                                          # 17
  - [-1, depth, RepELAN, [128, expansion]]                              # 18  stride 32

  - [[15, 18], 1, DFINEDecoder, [nc, 128, 300, 6, 8, layers, 512, {project: false}]]  # 19
