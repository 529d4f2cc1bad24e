"""Mismatches of a network and its likelihood that would give plausible, wrong numbers."""

from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import warn
from .batches import Batch
from .likelihoods import Bernoulli, Categorical, Likelihood

#: Outputs whose sum over classes is this close to one are probabilities. It allows for bfloat16.
PROBABILITY_SUM_TOLERANCE = 5e-3
#: A weak classifier's logits can all lie between 0 and 1. They are taken for probabilities only if
#: there are this many, and they come within this margin of both ends, as logits then seldom do.
MIN_SIGMOID_OUTPUTS, SIGMOID_MARGIN = 30, 0.2


def warn_of_misuse(likelihood: Likelihood, network: nn.Module, batch: Batch, outputs: Any) -> None:
    if isinstance(likelihood, Categorical):
        _check_categorical(likelihood, batch, outputs)
    elif isinstance(likelihood, Bernoulli) and outputs.numel():
        _check_bernoulli(network, outputs)


def _check_bernoulli(network: nn.Module, logits: Tensor) -> None:
    low, high = (limit.item() for limit in logits.aminmax())
    reaches_ends = low < SIGMOID_MARGIN and high > 1 - SIGMOID_MARGIN
    fills_range = logits.numel() >= MIN_SIGMOID_OUTPUTS and reaches_ends
    *_, last = network.modules()
    if low >= 0 and high <= 1 and (fills_range or isinstance(last, nn.Sigmoid)):
        warn(
            "The network's outputs look like probabilities, but are read as logits. Remove its "
            "sigmoid, or pass likelihood=Bernoulli(output=lambda p: p.logit(1e-7))."
        )


def _check_categorical(likelihood: Categorical, batch: Batch, logits: Tensor) -> None:
    if not logits.dim() or logits.shape[likelihood.class_dim(logits.dim())] < 2:
        return
    is_positive = logits.numel() and logits.min() >= 0
    dim = likelihood.class_dim(logits.dim())
    if is_positive and (logits.sum(dim) - 1).abs().max() < PROBABILITY_SUM_TOLERANCE:
        warn(
            "The network's outputs look like probabilities, but are read as logits. Remove its "
            "softmax, or pass likelihood=Categorical(output=torch.log)."
        )
    tokens, labels = batch.kwargs.get("input_ids"), batch.targets
    if likelihood.shift or not (isinstance(tokens, Tensor) and isinstance(labels, Tensor)):
        return
    has_decoder = "labels" in batch.kwargs or "decoder_input_ids" in batch.kwargs
    if labels.shape == tokens.shape and not has_decoder:
        scored = labels != likelihood.ignore_index
        if scored.any() and torch.equal(labels[scored].long(), tokens.to(labels)[scored].long()):
            warn(
                "The labels equal input_ids, as for a causal language model, whose outputs "
                "predict the next token. Pass likelihood=Categorical(shift=True)."
            )
