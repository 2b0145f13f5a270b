extends: rtdetr-nano.yaml
imports: [alpha_iou.py]

train:
  box_loss: [alpha_iou, {alpha: 2}]
