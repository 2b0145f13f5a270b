extends: rtdetr-nano.yaml
imports: [counting_head.py]

swap: {RTDETRDecoder: CountingDecoder}
