# R18 with a BiFPN neck: learned weighted sums in place of concatenation, and a skip across the middle level.
extends: rtdetr-r18.yaml

replace:
  13: [[11, 12], 1, Fusion, [bifpn]]
  18: [[16, 17], 1, Fusion, [bifpn]]
  21: [[20, 15, 12], 1, Fusion, [bifpn]]
  24: [[23, 10], 1, Fusion, [bifpn]]
