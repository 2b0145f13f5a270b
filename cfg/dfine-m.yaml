# D-FINE-M: S on HGNetv2-B2, with a fuller neck and a fourth decoder layer.
extends: dfine-s.yaml
pretrained: ustc-community/dfine-medium-coco
depth: 2
expansion: 1.0
layers: 4

backbone:
  - [-1, 1, HGStem, [24, 32, scaled_relu]]                              # 0  stride 4
  - [-1, 4, HGBlock, [32, 96, 3, False, False, scaled_relu]]            # 1
  - [-1, 1, DWConv, [96, 3, 2, {act: false}]]                           # 2
  - p3: [-1, 4, HGBlock, [64, 384, 3, False, False, scaled_relu]]       # 3  stride 8
  - [-1, 1, DWConv, [384, 3, 2, {act: false}]]                          # 4
  - [-1, 4, HGBlock, [128, 768, 5, True, False, scaled_relu]]           # 5
  - [-1, 4, HGBlock, [128, 768, 5, True, True, scaled_relu]]            # 6
  - p4: [-1, 4, HGBlock, [128, 768, 5, True, True, scaled_relu]]        # 7  stride 16
  - [-1, 1, DWConv, [768, 3, 2, {act: false}]]                          # 8
  - p5: [-1, 4, HGBlock, [256, 1536, 5, True, False, scaled_relu]]      # 9  stride 32
