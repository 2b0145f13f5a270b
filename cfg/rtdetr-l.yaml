# RT-DETR-L: R50's neck and decoder on HGNetv2-L. The head finds the rows named p3, p4 and p5.
extends: rtdetr-r50.yaml
pretrained: false

backbone:
  - [-1, 1, HGStem, [32, 48]]                                             # 0  stride 4
  - [-1, 6, HGBlock, [48, 128]]                                           # 1
  - [-1, 1, DWConv, [128, 3, 2, {act: false}]]                            # 2  stride 8
  - p3: [-1, 6, HGBlock, [96, 512]]                                       # 3
  - [-1, 1, DWConv, [512, 3, 2, {act: false}]]                            # 4  stride 16
  - [-1, 6, HGBlock, [192, 1024, 5, {lightconv: true}]]                   # 5
  - [-1, 6, HGBlock, [192, 1024, 5, {lightconv: true, shortcut: true}]]   # 6
  - p4: [-1, 6, HGBlock, [192, 1024, 5, {lightconv: true, shortcut: true}]]  # 7
  - [-1, 1, DWConv, [1024, 3, 2, {act: false}]]                           # 8  stride 32
  - p5: [-1, 6, HGBlock, [384, 2048, 5, {lightconv: true}]]               # 9
