# The RT-DETR paper's recipe for R50 and R101: that of rtdetr.yaml, with the stem and the backbone's norms frozen.
freeze: 3
freeze_norm: true

epochs: 72
batch: 16
imgsz: 640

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
