# RT-DETR-X: R101's neck and decoder on HGNetv2-X. The head finds the rows named p3, p4 and p5.
extends: rtdetr-r101.yaml
pretrained: false

backbone:
  - [-1, 1, HGStem, [32, 64]]                                             # 0  stride 4
  - [-1, 6, HGBlock, [64, 128]]                                           # 1
  - [-1, 1, DWConv, [128, 3, 2, {act: false}]]                            # 2  stride 8
  - [-1, 6, HGBlock, [128, 512]]                                          # 3
  - p3: [-1, 6, HGBlock, [128, 512, {shortcut: true}]]                    # 4
  - [-1, 1, DWConv, [512, 3, 2, {act: false}]]                            # 5  stride 16
  - [-1, 6, HGBlock, [256, 1024, 5, {lightconv: true}]]                   # 6
  - [-1, 6, HGBlock, [256, 1024, 5, {lightconv: true, shortcut: true}]]   # 7
  - [-1, 6, HGBlock, [256, 1024, 5, {lightconv: true, shortcut: true}]]   # 8
  - [-1, 6, HGBlock, [256, 1024, 5, {lightconv: true, shortcut: true}]]   # 9
  - p4: [-1, 6, HGBlock, [256, 1024, 5, {lightconv: true, shortcut: true}]]  # 10
  - [-1, 1, DWConv, [1024, 3, 2, {act: false}]]                           # 11 stride 32
  - [-1, 6, HGBlock, [512, 2048, 5, {lightconv: true}]]                   # 12
  - p5: [-1, 6, HGBlock, [512, 2048, 5, {lightconv: true, shortcut: true}]]  # 13
