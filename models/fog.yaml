extends: rtdetr-nano.yaml
imports: [fog.py]

train:
  transform: add_fog
