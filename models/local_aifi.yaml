extends: rtdetr-r18.yaml
imports: [local_aifi.py]

swap: {AIFI: LocalAIFI}
