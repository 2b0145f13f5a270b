# RT-DETR-R34: R18 with deeper stages and four decoder layers.
extends: rtdetr-r18.yaml
pretrained: PekingU/rtdetr_r34vd

replace:
  4: [-1, 1, Blocks, [64, BasicBlock, 3, 2, relu]]
  5: [-1, 1, Blocks, [128, BasicBlock, 4, 3, relu]]
  6: [-1, 1, Blocks, [256, BasicBlock, 6, 4, relu]]
  7: [-1, 1, Blocks, [512, BasicBlock, 3, 5, relu]]
  26: [[19, 22, 25], 1, RTDETRDecoder, [nc, 256, 300, 4, 8, 4]]
