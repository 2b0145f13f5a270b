# A small model for CPUs: half of R18's backbone, a 96-wide neck with single blocks, and a light decoder.
extends: rtdetr-r18.yaml
pretrained: false
imgsz: 320
depth_multiple: 0.33
width_multiple: 0.375

replace:
  4: [-1, 1, Blocks, [32, BasicBlock, 1, 2]]
  5: [-1, 1, Blocks, [64, BasicBlock, 1, 3]]
  6: [-1, 1, Blocks, [128, BasicBlock, 2, 4]]
  7: [-1, 1, Blocks, [256, BasicBlock, 1, 5]]
  9: [-1, 1, AIFI, [384, 4]]
  26: [[19, 22, 25], 1, RTDETRDecoder, [nc, {hidden: 128, queries: 100, heads: 4, layers: 2, ffn_width: 512, denoising: 16}]]

train: {cls_gain: 2.5, iou_aware_matching: true, pack_denoising: true, detach_queries: false}
