extends: rtdetr-r18.yaml
imports: [squeeze_excite.py]

insert_after:
  6: [-1, 1, SqueezeExcite, []]
  7: [-1, 1, SqueezeExcite, [{reduction: 32}]]
