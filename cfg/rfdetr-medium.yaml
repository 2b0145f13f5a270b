# RF-DETR Medium: Nano with larger images and four decoder layers.
extends: rfdetr-nano.yaml
pretrained: Roboflow/rf-detr-medium
imgsz: 576
grid: 36
layers: 4
