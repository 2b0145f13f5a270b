# RF-DETR Nano: DINOv2-S in four windows, one C2f and a shallow decoder. It has one level and no encoder.
nc: 91  # COCO's category ids, gaps included
pretrained: Roboflow/rf-detr-nano
imgsz: 384

grid: 24   # of learned positions: a cell for each 16 pixels of imgsz
layers: 2
frozen: 0  # how many of the ViT's first blocks are not trained

backbone:
  - [-1, 1, ViT, [vit_small_patch14_dinov2, [2, 5, 8, 11],
                  {patch: 16, grid: grid, ffn_width: 1536, layers: 12,
                   split: 2, global_blocks: [3, 6, 9],
                   frozen: frozen}]]                     # 0  stride 16

head:
  - [-1, 3, C2f, [256, {norm: layer}]]                   # 1
  - [-1, 1, ChannelNorm, []]                             # 2
  - [[-1], 1, RFDETRDecoder, [nc, {layers: layers}]]     # 3
