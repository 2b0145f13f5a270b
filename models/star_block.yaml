extends: rtdetr-r18.yaml
imports: [star_block.py]

replace:
  7: [-1, 1, Blocks, [512, StarBlock, 2, 5]]             # as a backbone stage's block
  25: [-1, 3, RepC3, [256, 0.5, {block: StarBlock}]]     # as a fusion's inner block
