# R18 without attention in the neck.
extends: rtdetr-r18.yaml

remove: [9]
