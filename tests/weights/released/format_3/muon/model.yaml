nc: 1
imgsz: 64
train: {box_loss: wiou, classes: [red], epochs: 3, single_cls: true}

backbone:
  - [-1, 1, Conv, [16, 3, 4]]  # 0
  - [-1, 1, Conv, [16, 3, 2]]  # 1

head:
  - [-1, 1, Conv, [128, 1]]  # 2
  - [-1, 1, Conv, [64, 1]]  # 3
  - [-1, 1, CBAM, [3]]  # 4
  - [-1, 1, Conv, [16, 1]]  # 5
  - [[-1], 1, RTDETRDecoder, [nc, 16, 6, 2, 2, 1, 16, {denoising: 6}]]  # 6
