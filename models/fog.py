"""A transform: fog, for half of the images."""

import numpy as np


def add_fog(
    image: np.ndarray, boxes: np.ndarray, labels: np.ndarray, random: np.random.Generator, density: float = 0.6
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """It is thickest at the top, where a road scene is farthest away."""
    if random.random() < 0.5:
        fog = random.uniform(0, density) * np.linspace(1, 0.3, len(image), dtype=np.float32)[:, None, None]
        image = (image * (1 - fog) + 220 * fog).astype(np.uint8)
    return image, boxes, labels
