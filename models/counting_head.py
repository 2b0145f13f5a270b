"""A head with a fourth loss term."""

from torch import Tensor

from detr_yaml.nn import Criterion, LossSettings, RTDETRDecoder, Targets, TrainingOutput


class CountingDecoder(RTDETRDecoder):
    """Its confidences learn to add up to the number of objects in the image."""

    def criterion(self, settings: LossSettings) -> Criterion:
        usual = super().criterion(settings)

        def loss(output: TrainingOutput, targets: Targets) -> dict[str, Tensor]:
            counted, true = output.logits.sigmoid().amax(2).sum(1), targets.mask.sum(1)
            return usual(output, targets) | {"count": 0.1 * (counted - true).abs().sum() / targets.normalizer}

        return loss
