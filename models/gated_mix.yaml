extends: rtdetr-r18.yaml
imports: [gated_mix.py]

replace:
  13: [[11, 12], 1, GatedMix, [256]]
  18: [[16, 17], 1, GatedMix, [256]]
