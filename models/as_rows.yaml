# BasicBlock and C2f, written as rows. They compute what the built-in ones do, and are a start for variants of them.
extends: rtdetr-nano.yaml

modules:
  MyBasicBlock:
    args: {ch_out: $in, stride: 1, shortcut: true}
    rows:
      - branch2a: [input, 1, ConvNormLayer, [ch_out, 3, stride, {act: relu}]]
      - branch2b: [-1, 1, ConvNormLayer, [ch_out, 3, 1]]
      - [input, stride == 2, nn.AvgPool2d, [2, 2, 0, true, false]]
      - short: [-1, not shortcut, ConvNormLayer, [ch_out, 1, 1]]
      - [[branch2b, short], 1, Add, []]
      - [-1, 1, nn.ReLU, [true]]

  MyC2f:
    args: {c2: $in, n: 1, shortcut: false, e: 0.5}
    rows:
      - cv1: [input, 1, Conv, [c2 * e * 2]]
      - [-1, 1, Chunk, [2, 1]]
      - m: [-1, n, Bottleneck, [c2 * e, shortcut, {e: 1.0}]]
      - [[cv1, m.all], 1, Concat, []]
      - cv2: [-1, 1, Conv, [c2]]

swap: {BasicBlock: MyBasicBlock, RepC3: MyC2f}
