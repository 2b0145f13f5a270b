# The RT-DETR paper's recipe, for R18 and R34: detr-yaml train cfg/rtdetr-r18.yaml cfg=recipes/rtdetr.yaml data=COCO
# The paper starts from an ImageNet backbone: add pretrained=ResNet18_vd_pretrained_from_paddle.pth.
epochs: 72
batch: 16
imgsz: 640

freeze_norm: false

optimizer: adamw
lr0: 1.0e-4
backbone_lr: 0.1
weight_decay: 1.0e-4
clip: 0.1
warmup: 0
decay: 0
ema: 0.9999
ema_ramp: 2000
class_loss: varifocal
cls_gain: 1
iou_aware_matching: false
pack_denoising: false
detach_queries: true

photometric: 0.5
channel_shuffle: 0.5
zoom_out: 0.5
iou_crop: 0.8
fliplr: 0.5
multi_scale: true
zoom: 0
translate: 0
