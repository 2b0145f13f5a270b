# RT-DETR-R50-m: a half-width neck, and a decoder that trains six layers and is read at the third.
# Its own COCO weights are an official .pth file; by default it starts from R50's, wherever they fit.
extends: rtdetr-r50.yaml
neck_expansion: 0.5

replace:
  26: [[19, 22, 25], 1, RTDETRDecoder, [nc, {layers: 6, eval_idx: 2}]]
