import sys

from detr_yaml.cli import main

sys.exit(main())
