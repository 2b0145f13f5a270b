# RF-DETR Small: Nano with larger images and a third decoder layer.
extends: rfdetr-nano.yaml
pretrained: Roboflow/rf-detr-small
imgsz: 512
grid: 32
layers: 3
