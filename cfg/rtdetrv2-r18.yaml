# RT-DETRv2-R18. The network is R18's, with a count of sampling points for each level; the gain is in its weights.
extends: rtdetr-r18.yaml
pretrained: PekingU/rtdetr_v2_r18vd

replace:
  26: [[19, 22, 25], 1, RTDETRDecoder, [nc, {points: [4, 4, 4], layers: 3}]]
