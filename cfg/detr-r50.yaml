# The original DETR-R50. Images keep their shape: the shorter side becomes 800, the longer at most 1333.
nc: 91  # COCO's category ids, gaps included
pretrained: facebook/detr-resnet-50
imgsz: 800
keep_aspect: true
activation: nn.ReLU()

position: SinePosition  # or LearnedPosition

backbone:
  - [-1, 1, Normalize, []]                                     # 0  ImageNet's mean and deviation
  - [-1, 1, ResNetLayer, [3, 64, {is_first: true}]]            # 1  stride 4
  - [-1, 1, ResNetLayer, [64, 64, 1, {n: 3}]]                  # 2
  - [-1, 1, ResNetLayer, [256, 128, 2, {n: 4}]]                # 3  stride 8
  - [-1, 1, ResNetLayer, [512, 256, 2, {n: 6}]]                # 4  stride 16
  - [-1, 1, ResNetLayer, [1024, 512, 2, {n: 3}]]               # 5  stride 32

head:
  - features: [-1, 1, nn.Conv2d, [256, 1]]                     # 6
  - positions: [-1, 1, position, []]                           # 7
  - [[features, positions], 6, DETREncoder, [2048, 8]]         # 8
  - [[-1, positions], 1, DETRDecoder, [nc, 100, 8, 6, 2048]]   # 9
