# RT-DETR-R101: R50 with a deeper third stage and a wider neck.
extends: rtdetr-r50.yaml
pretrained: PekingU/rtdetr_r101vd
neck_width: 384
aifi_width: 2048

replace:
  6: [-1, 1, Blocks, [256, BottleNeck, 23, 4, relu]]
