"""Scores for predictions. Class probabilities have shape (..., classes)."""

from typing import Any

import torch
from torch import Tensor

from .core.errors import SWAGError, check_count
from .core.tables import as_tensor, class_labels, match_shape


def _tensor(values: Any) -> Tensor:
    """`torch.as_tensor` would move a tensor to the default device."""
    return values if isinstance(values, Tensor) else as_tensor(values)


def _on_cpu(values: Any) -> Tensor:
    return _tensor(values).detach().cpu()


def _checked(probabilities: Any) -> Tensor:
    probabilities = _on_cpu(probabilities).double()
    if not probabilities.numel():
        raise SWAGError("There are no predictions to score.")
    if not (probabilities.min() >= 0 and (probabilities.sum(-1) - 1).abs().max() < 0.02):
        raise SWAGError(
            "Expected probabilities that sum to one over the last dimension. "
            "If these are logits, apply softmax first."
        )
    return probabilities


def _table(probabilities: Any, labels: Any) -> tuple[Tensor, Tensor]:
    probabilities = _checked(probabilities)
    labels = class_labels(labels, probabilities.shape[:-1], probabilities.shape[-1])
    return probabilities.reshape(-1, probabilities.shape[-1]), labels.cpu().reshape(-1)


def entropy(probabilities: Any, dim: int = -1) -> Tensor:
    """−Σ p log p, in nats."""
    probabilities = _tensor(probabilities)
    tiny = torch.finfo(probabilities.dtype).tiny
    return -(probabilities * probabilities.clamp_min(tiny).log()).sum(dim)


def accuracy(probabilities: Any, labels: Any) -> float:
    """The share of rows whose most probable class is the label."""
    probabilities, labels = _table(probabilities, labels)
    return (probabilities.argmax(-1) == labels).double().mean().item()


def nll(probabilities: Any, labels: Any) -> float:
    """The mean negative log probability of the labels."""
    probabilities, labels = _table(probabilities, labels)
    return -probabilities.gather(1, labels[:, None]).log().mean().item()


def brier(probabilities: Any, labels: Any) -> float:
    """The squared distance to the one-hot label, summed over classes and averaged over rows."""
    probabilities, labels = _table(probabilities, labels)
    of_label = probabilities.gather(1, labels[:, None])[:, 0]
    return (probabilities.square().sum(-1) - 2 * of_label + 1).mean().item()


def reliability(probabilities: Any, labels: Any, bins: int = 15) -> tuple[Tensor, Tensor, Tensor]:
    """Mean confidence, accuracy and count in each non-empty, equal-width bin (low, high]."""
    probabilities, labels = _table(probabilities, labels)
    confidence, predicted = probabilities.max(-1)
    index = ((confidence * check_count("bins", bins)).ceil().long() - 1).clamp(0, bins - 1)
    counts = index.bincount(minlength=bins)
    used = counts > 0
    correct = (predicted == labels).double()
    means = [index.bincount(values, bins)[used] / counts[used] for values in (confidence, correct)]
    return means[0], means[1], counts[used]


def ece(probabilities: Any, labels: Any, bins: int = 15) -> float:
    """Expected calibration error: the count-weighted gap between confidence and accuracy."""
    confidence, correct, counts = reliability(probabilities, labels, bins)
    return ((confidence - correct).abs() @ counts.double() / counts.sum()).item()


def accuracy_by_entropy(probabilities: Any, labels: Any, thresholds: Any) -> tuple[Tensor, Tensor]:
    """Accuracy on, and share of, the rows whose entropy is at most each threshold.

    A label outside the predicted classes marks an unseen class, and counts as an error. Where a
    threshold keeps no row, the accuracy is NaN.
    """
    probabilities = _checked(probabilities)
    labels = match_shape(labels, probabilities.shape[:-1]).cpu()
    kept = entropy(probabilities).reshape(-1) <= _on_cpu(thresholds).reshape(-1, 1)
    correct = (probabilities.argmax(-1) == labels).reshape(-1)
    return (kept & correct).sum(1) / kept.sum(1), kept.double().mean(1)


def auroc(seen_scores: Any, unseen_scores: Any) -> float:
    """The chance that an unseen input scores higher, in entropy say, than a seen one."""
    from scipy.stats import rankdata

    seen, unseen = (_on_cpu(s).double().reshape(-1) for s in (seen_scores, unseen_scores))
    scores = torch.cat([unseen, seen])
    if not len(seen) or not len(unseen) or scores.isnan().any():
        raise SWAGError("auroc needs at least one seen and one unseen score, and no NaN.")
    # Mann and Whitney's count of pairs, in which a tie counts as half.
    pairs = rankdata(scores.numpy())[: len(unseen)].sum() - len(unseen) * (len(unseen) + 1) / 2
    return float(pairs) / (len(seen) * len(unseen))


def rmse(mean: Any, targets: Any) -> float:
    """The root mean squared error."""
    mean = _on_cpu(mean).double()
    return (mean - match_shape(targets, mean.shape).cpu()).square().mean().sqrt().item()


def coverage(lower: Any, upper: Any, targets: Any) -> float:
    """The share of targets inside their intervals."""
    lower = _on_cpu(lower)
    upper, targets = (match_shape(values, lower.shape).cpu() for values in (upper, targets))
    return ((lower <= targets) & (targets <= upper)).double().mean().item()
