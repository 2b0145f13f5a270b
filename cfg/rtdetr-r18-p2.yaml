# R18 with a stride-4 level, for small objects: the top-down path goes one step further, and comes back.
extends: rtdetr-r18.yaml

insert_after:
  19:
    - lateral: [-1, 1, Conv, [256]]
    - [-1, 1, nn.Upsample, [None, 2, nearest]]
    - [4, 1, Conv, [256, {act: false}]]
    - [[-2, -1], 1, Concat, [1]]
    - p2: [-1, 3, RepC3, [256, 0.5]]
    - [-1, 1, Conv, [256, 3, 2]]
    - [[-1, lateral], 1, Concat, [1]]
    - [-1, 3, RepC3, [256, 0.5]]  # whoever read row 19 now reads this

replace:
  26: [[p2, 19, 22, 25], 1, RTDETRDecoder, [nc, 256, 300, 4, 8, 3]]
