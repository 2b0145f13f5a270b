# DLA-34 with its own neck, iterative deep aggregation, in place of CCFM. IDA reads [shallow, deep].
extends: rtdetr-dla34.yaml

head:
  - [7, 1, Conv, [256, {act: false}]]                          # 8
  - p5: [-1, 1, AIFI, [1024, 8]]                               # 9   stride 32
  - p4: [[6, p5], 1, IDA, [256]]                               # 10  stride 16
  - [[5, 6], 1, IDA, [128]]                                    # 11
  - p3: [[-1, p4], 1, IDA, [128]]                              # 12  stride 8
  - [[p3, p4, p5], 1, RTDETRDecoder, [nc, {layers: 3}]]        # 13
