# The built-in modules that are written as rows. To change one, copy it into your own file's `modules:`.
modules:
  GhostConv:
    doc: Half of the channels by a convolution, and the rest from those by a depthwise one (Han et al., 2020).
    args: {c2: $in, k: 1, s: 1, g: 1, act: true, dw: 5}
    rows:
      - cv1: [input, 1, Conv, [c2 / 2, k, s, {g: g, act: act}]]
      - cv2: [-1, 1, Conv, [c2 / 2, dw, {g: c2 / 2, act: act}]]
      - [[cv1, cv2], 1, Concat, []]

  GSConv:
    doc: A dense and a depthwise convolution side by side, with their channels shuffled (Li et al., 2022).
    args: {c2: $in, k: 1, s: 1, g: 1, act: true}
    rows:
      - cv1: [input, 1, Conv, [c2 / 2, k, s, {g: g, act: act}]]
      - cv2: [-1, 1, Conv, [c2 / 2, 5, {g: c2 / 2, act: act}]]
      - [[cv1, cv2], 1, Concat, []]
      - [-1, 1, Shuffle, [c2 / 2]]

  GSBottleneck:
    doc: Two GSConvs beside a 1x1 (Li et al., 2022).
    args: {c2: $in, e: 1.0}
    rows:
      - [input, 1, GSConv, [c2 * e]]
      - [-1, 1, GSConv, [c2, 3, {act: false}]]
      - shortcut: [input, 1, Conv, [c2, {act: false}]]
      - [[-2, -1], 1, Add, []]

  VoVGSCSP:
    doc: The slim neck's fusion block, a C3 of GSBottlenecks (Li et al., 2022).
    args: {c2: $in, n: 1, shortcut: true, g: 1, e: 0.5}  # its authors' files give `shortcut` and `g`, which do nothing
    rows:
      - cv1: [input, 1, Conv, [c2 * e]]
      - gsb: [-1, n, GSBottleneck, []]
      - cv2: [input, 1, Conv, [c2 * e]]
      - [[cv2, gsb], 1, Concat, []]
      - cv3: [-1, 1, Conv, [c2]]

  FasterBlock:
    doc: A partial convolution and a pointwise MLP, with a shortcut (Chen et al., 2023).
    args: {c2: $in, n_div: 4, ratio: 2, act: true}
    rows:
      - adjusted: [input, $in != c2, Conv, [c2]]
      - spatial: [-1, 1, PConv, [3, n_div]]
      - expand: [-1, 1, Conv, [c2 * ratio, {act: act}]]
      - reduce: [-1, 1, nn.Conv2d, [c2, 1, {bias: false}]]
      - [[adjusted, reduce], 1, Add, []]

  StarBlock:
    doc: Mix channels by the product of two linear maps, between depthwise convolutions (Ma et al., 2024).
    args: {ratio: 3}
    rows:
      - [input, 1, nn.Conv2d, [$in, 7, {padding: 3, groups: $in}]]
      - gathered: [-1, 1, nn.BatchNorm2d, []]
      - [gathered, 1, nn.Conv2d, [$in * ratio, 1]]
      - [-1, 1, nn.ReLU6, []]
      - [gathered, 1, nn.Conv2d, [$in * ratio, 1]]
      - [[-2, -1], 1, Multiply, []]
      - [-1, 1, nn.Conv2d, [$in, 1]]
      - [-1, 1, nn.BatchNorm2d, []]
      - [-1, 1, nn.Conv2d, [$in, 7, {padding: 3, groups: $in}]]
      - [[input, -1], 1, Add, []]

  ConvGLU:
    doc: A gated MLP whose gate has a depthwise convolution (Shi, 2024). It suits AIFI.ffn.
    args: {ratio: 4, shortcut: false}
    rows:
      - fc1: [input, 1, nn.Conv2d, [$in * ratio * 2 / 3 * 2, 1]]
      - [fc1, 1, Chunk, [2, 0]]
      - dwconv: [-1, 1, nn.Conv2d, [$in * ratio * 2 / 3, 3, {padding: 1, groups: $in * ratio * 2 / 3}]]
      - [-1, 1, nn.GELU, []]
      - [fc1, 1, Chunk, [2, 1]]
      - [[-2, -1], 1, Multiply, []]
      - fc2: [-1, 1, nn.Conv2d, [$in, 1]]
      - [[fc2, input], shortcut, Add, []]

  SE:
    doc: Gate each channel by the means of all (Hu et al., 2018).
    args: {reduction: 16, bias: false}
    rows:
      - [input, 1, nn.AdaptiveAvgPool2d, [1]]
      - fc1: [-1, 1, nn.Conv2d, [$in / reduction, 1, {bias: bias}]]
      - [-1, 1, nn.ReLU, []]
      - fc2: [-1, 1, nn.Conv2d, [$in, 1, {bias: bias}]]
      - [-1, 1, nn.Sigmoid, []]
      - [[input, -1], 1, Multiply, []]

  LKA:
    doc: Large-kernel attention, a gate from a 21x21 convolution in three cheap parts (Guo et al., 2023).
    rows:
      - [input, 1, nn.Conv2d, [$in, 5, {padding: 2, groups: $in}]]
      - [-1, 1, nn.Conv2d, [$in, 7, {padding: 9, dilation: 3, groups: $in}]]
      - [-1, 1, nn.Conv2d, [$in, 1]]
      - [[input, -1], 1, Multiply, []]

  HWD:
    doc: Halve the resolution by a Haar transform, and mix its four bands (Xu et al., 2023).
    args: {c2: $in, act: relu}
    rows:
      - [input, 1, Haar, []]
      - conv: [-1, 1, Conv, [c2, {act: act}]]
