"""TIM: Transductive Information Maximization."""

from typing import Annotated

from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from .baseline import Baseline

LossWeight = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Tim(Baseline):
    """TIM-GD (Boudiaf et al. 2020).

    This is Baseline++ whose fine-tuning also maximizes the mutual information between the queries and their
    predicted labels: each prediction should be confident, and the predicted classes balanced.
    """

    is_transductive = True

    class Options(Baseline.Options):
        # The support set's cross-entropy has the weight 1.
        certainty: LossWeight = 1.0  # of the conditional entropy, which is minimized
        evenness: LossWeight = 1.0  # of the marginal entropy, which is maximized

    def score_together(self, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        normalized_queries = F.normalize(queries.detach(), dim=-1)

        def compute_information_loss(weights: Tensor) -> Tensor:
            probabilities = (weights @ normalized_queries.mT).softmax(1)  # [E, classes, Q]
            conditional_entropy = _compute_entropy(probabilities).mean(1)
            marginal_entropy = _compute_entropy(probabilities.mean(2))
            losses = self.options.certainty * conditional_entropy - self.options.evenness * marginal_entropy
            return losses.sum()

        return self.score(self.finetune_classifier(support, labels, compute_information_loss), queries)


def _compute_entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * (probabilities + 1e-12).log()).sum(1)
