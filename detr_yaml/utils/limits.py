"""Sizes past which input is refused at once. Each is well above what real models and data sets need."""

YAML_BYTES = 4_000_000
YAML_VALUES = 200_000  # with aliases expanded
YAML_DEPTH = 32
EXTENDS_DEPTH = 16
EXTENDED_FILES = 64
COMBINED_VARIANTS = 6  # which make 64 models

ROWS = 1_000
MODULE_DEPTH = 16
BUILT_ROWS = 20_000  # with those inside modules
REPEATS = 256
ARGUMENT = 65_536  # any whole number in a row, channels included
CLASSES = 50_000
PARAMETERS = 2_000_000_000
PARAMETER_TENSORS = 20_000
ROW_VALUES = 2**30  # one row's output for one image

IMAGE_SIZE = 8_192  # a side of the network's input
TILE = 65_536
CHANNELS = 64
IMAGE_PIXELS = 2**30  # an image file; OpenCV decodes no more
BOXES_IN_IMAGE = 20_000
