"""Zero-shot logits from the class names, weighted by how well they classify the labeled examples."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

# The grid for the posterior mean of the inverse temperature. 0 means uninformative class names.
CANDIDATE_INVERSE_TEMPERATURES = torch.tensor([0, 5, 10, 20, 30, 45, 65, 90, 120, 160, 220.0])
ZERO_SHOT_INVERSE_TEMPERATURE = 100.0  # about the logit scale that image-text models are trained with
OFFSET_FRACTION = 0.5  # a class name's offset is this times its mean cosine with the support images
# `weight` decreases linearly to 0 when the mean zero-shot probability of the true class is below this.
FULL_WEIGHT_TEXT_ACCURACY = 0.3


@dataclass
class TextPrior:
    """A zero-shot classifier whose logits are added to those of a few-shot method."""

    text_embeddings: Tensor  # [classes, D], normalized
    offsets: Tensor  # [classes]; some names have a higher cosine with every image
    inverse_temperature: Tensor  # scalar; converts cosines to zero-shot logits
    weight: Tensor  # scalar; converts cosines to the term that is added to the method's logits

    @classmethod
    def fit(cls, text_embeddings: Tensor, support: Tensor, targets: Tensor) -> Self:
        """Fit the offsets, temperature and weight, using the support set as validation data for the names.

        Args:
            text_embeddings: [classes, D], normalized.
            support: [N, at least D] image embeddings. N may be 0.
            targets: [N] class indices.
        """
        if not len(support):
            return cls(
                text_embeddings,
                offsets=text_embeddings.new_zeros(len(text_embeddings)),
                inverse_temperature=text_embeddings.new_tensor(ZERO_SHOT_INVERSE_TEMPERATURE),
                weight=text_embeddings.new_tensor(0.0),
            )
        class_sizes = torch.bincount(targets)
        sample_weight = 1 / class_sizes[targets]  # sums to 1 in each class
        cosines = _compute_cosines(text_embeddings, support)
        offsets = OFFSET_FRACTION * sample_weight @ cosines / sample_weight.sum()
        cosines = cosines - offsets
        # The errors within a class are correlated, so n examples count as sqrt(n) independent ones.
        sqrt_shot = compute_effective_shot(class_sizes) ** 0.5
        inverse_temperature = _estimate_inverse_temperature(cosines, targets, sample_weight, sqrt_shot)
        # A name that describes a similar class also scores above chance, but biases the predictions.
        probabilities = (ZERO_SHOT_INVERSE_TEMPERATURE * cosines).softmax(1)
        soft_accuracy = sample_weight @ probabilities.gather(1, targets[:, None])[:, 0] / sample_weight.sum()
        reliability = (soft_accuracy / FULL_WEIGHT_TEXT_ACCURACY).clamp(max=1)
        weight = reliability * inverse_temperature / sqrt_shot
        return cls(text_embeddings, offsets, inverse_temperature, weight)

    def compute_logits(self, embeddings: Tensor) -> Tensor:
        """Return the term [Q, classes] to add to the method's logits."""
        return self.weight * (_compute_cosines(self.text_embeddings, embeddings) - self.offsets)

    def compute_zero_shot_probabilities(self, embeddings: Tensor) -> Tensor:
        """Return probabilities [Q, classes] from the class names alone."""
        return (self.inverse_temperature * _compute_cosines(self.text_embeddings, embeddings)).softmax(-1)


def compute_effective_shot(class_sizes: Tensor) -> float:
    """Return the harmonic mean of the nonzero sizes, since a class mean's variance scales as 1 / size."""
    return 1 / (1 / class_sizes[class_sizes > 0]).mean().item()


def _estimate_inverse_temperature(
    cosines: Tensor, targets: Tensor, sample_weight: Tensor, samples_per_class: float
) -> Tensor:
    """Return the posterior mean over the candidates, with half of the prior mass on 0."""
    candidates = CANDIDATE_INVERSE_TEMPERATURES.to(cosines.device)
    losses = torch.stack(
        [sample_weight @ F.cross_entropy(scale * cosines, targets, reduction="none") for scale in candidates]
    )
    log_prior = torch.where(candidates == 0, len(candidates) - 1, 1).log()
    return (log_prior - losses * samples_per_class).softmax(0) @ candidates


def _compute_cosines(text_embeddings: Tensor, image_embeddings: Tensor) -> Tensor:
    """Return cosines [N, classes], from the first D image features: those in the image-text space."""
    return F.normalize(image_embeddings[:, : text_embeddings.shape[1]], dim=-1) @ text_embeddings.T
