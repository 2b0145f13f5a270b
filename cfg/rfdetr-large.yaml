# RF-DETR Large: Nano with the largest images and four decoder layers.
extends: rfdetr-nano.yaml
pretrained: Roboflow/rf-detr-large
imgsz: 704
grid: 44
layers: 4
