# For small data sets: DINOv2-S's features, a light pyramid and a narrow decoder.
nc: 80
imgsz: 448  # attention grows with the square of the area: at 640 a step takes over twice as long on a CPU
pretrained: timm/vit_small_patch14_dinov2.lvd142m  # self-supervised
frozen: 0  # how many of its nine blocks are not trained. 9 halves a step's time on a CPU, but needs more steps

backbone:
  - [-1, 1, ViT, [vit_small_patch14_dinov2, [2, 4, 6, 8], {frozen: frozen}]]  # 0  stride 16

head:
  - [-1, 1, Conv, [256, 1, 1]]                  # 1
  - p4: [-1, 1, C2f, [128]]                     # 2
  - p5: [-1, 1, Conv, [128, 3, 2]]              # 3  stride 32

  # Patches hold no fine detail, so that comes straight from the image.
  - [image, 1, Conv, [16, 3, 2]]                # 4
  - [-1, 1, Conv, [32, 3, 2]]                   # 5
  - detail: [-1, 1, Conv, [64, 3, 2]]           # 6
  - [p4, 1, nn.Upsample, [None, 2, nearest]]    # 7
  - [[-1, detail], 1, Concat, [1]]              # 8
  - p3: [-1, 1, C2f, [128]]                     # 9  stride 8

  - [[p3, p4, p5], 1, RTDETRDecoder, [nc, {hidden: 128, heads: 4, layers: 3, ffn_width: 512, denoising: 16}]]  # 10

train: {cls_gain: 2.5, iou_aware_matching: true, pack_denoising: true, detach_queries: false}
