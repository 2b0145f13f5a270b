# A typical paper: a partial-convolution block, another attention, a slim neck, DySample, a P2 level and another loss.
extends: [rtdetr-nano.yaml, rtdetr-r18-p2.yaml]
swap:
  BasicBlock.branch2b: FasterBlock
  AIFI.attention: [HiLo, {heads: 4}]
  RepC3: VoVGSCSP
  nn.Upsample: DySample
replace:
  28: [-1, 1, GSConv, [256, 3, 2]]
  31: [-1, 1, GSConv, [256, 3, 2]]
train: {box_loss: mpdiou}
