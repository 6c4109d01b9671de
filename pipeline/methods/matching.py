"""Matching Networks."""

import torch
from torch import Tensor, nn

from .distance import Distance
from .method import Method, Setup, State, compute_class_maxima, compute_class_sums

PROCESSING_STEPS = 3  # K, of the paper's attention LSTM


class Matching(Method):
    """Matching Networks (Vinyals et al. 2016): softmax attention over the support set, summed per class."""

    default_distance = "cosine"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.distance = Distance(setup.params.distance, setup.embedding_dim, setup.params.temperature)
        self.context = FullContextEmbedding(setup.embedding_dim) if setup.params.fce else None
        self.learns_comparison = setup.params.fce

    def fit(self, support: Tensor, labels: Tensor) -> State:
        return self.context.encode_support(support) if self.context else support, labels

    def score(self, state: State, queries: Tensor) -> Tensor:
        support, labels = state
        if self.context:
            queries = self.context.encode_queries(support, queries)
        similarities = -self.distance(queries, support)
        # A log-sum-exp per class, shifted by that class's maximum so that it cannot underflow.
        maxima = compute_class_maxima(similarities.detach(), labels)
        shifted = similarities - maxima.gather(2, labels.expand_as(similarities))
        return maxima + compute_class_sums(shifted.exp(), labels, dim=2).log()


class FullContextEmbedding(nn.Module):
    """Full context embeddings (FCE), which condition every embedding on the whole support set."""

    def __init__(self, embedding_dim: int) -> None:
        super().__init__()
        self.support_reader = nn.LSTM(embedding_dim, embedding_dim, batch_first=True, bidirectional=True)
        self.query_reader = nn.LSTMCell(2 * embedding_dim, embedding_dim)

    def encode_support(self, support: Tensor) -> Tensor:
        """Apply the paper's g, a bidirectional LSTM with a skip connection, to [E, S, D]."""
        forward_states, backward_states = self.support_reader(support)[0].chunk(2, dim=-1)
        return support + forward_states + backward_states

    def encode_queries(self, support: Tensor, queries: Tensor) -> Tensor:
        """Apply the paper's f, an LSTM that attends to the encoded `support`, to [E, Q, D]."""
        encoded, cell = queries, torch.zeros_like(queries).flatten(0, 1)
        for _ in range(PROCESSING_STEPS):
            # The paper's dimensions are inconsistent; here the readout joins the input, not the hidden state.
            readout = (encoded @ support.mT).softmax(-1) @ support
            inputs = torch.cat([queries, readout], dim=-1).flatten(0, 1)
            hidden, cell = self.query_reader(inputs, (encoded.flatten(0, 1), cell))
            encoded = queries + hidden.view_as(queries)
        return encoded
