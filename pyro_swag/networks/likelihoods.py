"""Likelihoods: from a network's outputs to a distribution over targets."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, ClassVar

import torch
from pyro import distributions as dist
from torch import Tensor
from torch.distributions import Distribution, OneHotCategorical
from torch.nn import functional
from torch.nn.functional import pad, softplus
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.overrides import TorchFunctionMode

from ..core import metrics
from ..core.errors import SWAGError, check_choice, check_positive
from ..core.linalg import working_dtype
from ..core.tables import as_tensor, class_labels, match_shape
from ..core.validation import validated

#: Picks the tensor to use from what the network returns: a key, an index or a function.
Output = str | int | Callable[[Any], Any] | None
#: A temperature or a noise scale, one noise scale for each output, or None if untuned.
Spread = float | tuple[float, ...] | None

#: Stands for a function, or any other argument that a file cannot hold, among saved options.
_UNSAVED = "<not saved>"
#: Ends the message of an error about outputs that cannot be averaged.
USE_NETWORKS = (
    "For outputs that cannot be averaged, such as generated text or detected boxes, run the "
    "drawn networks yourself: for drawn in swag.networks(30)."
)
UNKNOWN_NOISE = (
    "The observation noise is unknown. Estimate it with tune(validation_batches, "
    "likelihood='gaussian'), or pass likelihood=Gaussian(noise=...)."
)

_SEQUENCES = (tuple, list)  # torch.export cannot trace a union in some versions.
_NOISE_LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "scale": lambda raw: raw,
    "log_scale": torch.exp,
    "softplus_scale": softplus,
    "variance": torch.sqrt,
    "log_variance": lambda raw: (raw / 2).exp(),
    "softplus_variance": lambda raw: softplus(raw).sqrt(),
}


def checked_noise(noise: Any) -> float | tuple[float, ...]:
    """One positive number, or a tuple with one for each output."""
    if isinstance(noise, Real):
        return check_positive("noise", noise)
    values = noise if isinstance(noise, list | tuple) else as_tensor(noise).reshape(-1).tolist()
    scales = tuple(check_positive("noise", value) for value in values or [None])
    return scales[0] if len(scales) == 1 else scales


class Likelihood:
    """Base class. `spread` is what `tune` can choose: a temperature or a noise scale."""

    name: ClassVar[str]
    output: Output = None

    @property
    def spread_name(self) -> str | None:
        """``"temperature"``, ``"noise"``, or None if there is nothing to tune."""
        return "temperature"

    def select(self, outputs: Any) -> Any:
        """The part of the network's outputs that `distribution` needs."""
        return _widened(_single_tensor(_pick(outputs, self.output)))

    def distribution(self, selected: Any, spread: Any) -> Distribution:
        raise NotImplementedError

    def observed(self, selected: Any, targets: Any) -> tuple[Any, Tensor | None]:
        """A batch's targets, and a mask of those that count if the outputs have a say in that."""
        return targets, None

    def stacked_distribution(self, stacked: Any, spread: Any, scores: bool) -> Distribution | None:
        """For several draws' outputs, with draws first. None if each needs its own call.

        Unless it `scores` targets, only its moments are needed.
        """
        return self.distribution(stacked, spread)

    def restore_layout(self, per_class: Tensor) -> Tensor:
        """Put a tensor shaped like the distribution's mean in the layout of the outputs."""
        return per_class

    def align(self, targets: Any, distribution: Distribution) -> tuple[Tensor, Tensor | None]:
        """Targets that `distribution` can score, and a mask of those that count."""
        if isinstance(distribution, torch.distributions.Categorical):
            logits = distribution.logits
            ignore_index = getattr(self, "ignore_index", None)
            labels = class_labels(targets, logits.shape[:-1], logits.shape[-1], ignore_index)
            labels = labels.to(logits.device)
            if ignore_index is None:
                return labels, None
            return labels.masked_fill(labels == ignore_index, 0), labels != ignore_index
        shape = distribution.batch_shape + distribution.event_shape
        values = match_shape(targets, shape).to(mean_and_variance(distribution)[0])
        support = distribution.support or dist.constraints.real
        if not (values.isfinite().all() and support.check(values).all()):
            raise SWAGError(
                f"Some targets are out of range for a {type(distribution).__name__} likelihood, "
                f"whose support is {support}, or are not finite."
            )
        return values, None

    def __deepcopy__(self, memo: dict) -> "Likelihood":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle cannot hold a lambda, so such a likelihood is asked for again."""
        try:
            pickle.dumps(vars(self))
        except (pickle.PicklingError, AttributeError):
            return Unsaved, (self.name,)
        return super().__reduce_ex__(protocol)


@dataclass(frozen=True)
class Categorical(Likelihood):
    """The outputs are logits over classes: per row, per token or per pixel.

    Args:
        dim: The class dimension. By default the last, or 1 for outputs with four or more
            dimensions, such as (rows, classes, height, width).
        ignore_index: Targets with this value are not scored.
        output: Picks the logits from a dict or tuple of outputs.
        shift: Score each position against the next target, as for a causal language model
            whose labels are its inputs.
        probabilities: The network ends in a softmax, so its outputs are not logits.
    """

    name: ClassVar[str] = "categorical"
    dim: int | None = None
    ignore_index: int = -100
    output: Output = None
    shift: bool | None = None
    probabilities: bool = False

    def select(self, outputs: Any) -> Tensor:
        selected = super().select(outputs)
        if self.probabilities:
            return selected.clamp_min(torch.finfo(selected.dtype).tiny).log()
        return selected

    def class_dim(self, rank: int) -> int:
        dim = self.dim if self.dim is not None else (1 if rank > 3 else -1)
        return -1 if dim >= rank - 1 else dim

    def distribution(self, selected: Tensor, spread: Any) -> Distribution:
        logits = self._logits(selected, self.class_dim(selected.dim()), spread)
        return dist.Categorical(logits=logits, validate_args=False)

    def stacked_distribution(self, stacked: Tensor, spread: Any, scores: bool) -> Distribution:
        dim = self.class_dim(stacked.dim() - 1)
        logits = self._logits(stacked, dim + (dim >= 0), spread)
        if scores:
            return dist.Categorical(logits=logits, validate_args=False)
        return torch.distributions.Categorical(logits.softmax(-1), validate_args=False)

    def _logits(self, outputs: Tensor, dim: int, spread: Any) -> Tensor:
        logits = outputs if dim == -1 else outputs.movedim(dim, -1)
        if logits.shape[-1] < 2:
            raise SWAGError(
                "A categorical likelihood needs two or more outputs per row. For one logit use "
                "likelihood='bernoulli', and for regression likelihood='gaussian'."
            )
        return logits / spread if spread else logits

    def align(self, targets: Any, distribution: Distribution) -> tuple[Tensor, Tensor | None]:
        assert isinstance(distribution, torch.distributions.Categorical)
        shape = distribution.logits.shape
        if len(shape) == 3 and shape[1] != shape[2] and as_tensor(targets).shape == shape[::2]:
            raise SWAGError(
                f"Targets of shape {tuple(shape[::2])} suggest that the classes are in another "
                "dimension. For (rows, classes, length), pass likelihood=Categorical(dim=1)."
            )
        return super().align(self.shifted(targets, distribution.batch_shape), distribution)

    def shifted(self, targets: Any, shape: torch.Size) -> Any:
        """The target that each position predicts."""
        if not self.shift:
            return targets
        return pad(match_shape(targets, shape).long()[..., 1:], (0, 1), value=self.ignore_index)

    def restore_layout(self, per_class: Tensor) -> Tensor:
        dim = self.class_dim(per_class.dim())
        return per_class if dim == -1 else per_class.movedim(-1, dim)


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """Each output is the logit of its own yes-or-no label: binary or multilabel.

    Args:
        output: Picks the logits from a dict or tuple of outputs.
        probabilities: The network ends in a sigmoid, so its outputs are not logits.
    """

    name: ClassVar[str] = "bernoulli"
    output: Output = None
    probabilities: bool = False

    def select(self, outputs: Any) -> Tensor:
        selected = super().select(outputs)
        return selected.logit(torch.finfo(selected.dtype).eps) if self.probabilities else selected

    def distribution(self, selected: Tensor, spread: Any) -> Distribution:
        return dist.Bernoulli(logits=selected / (spread or 1.0), validate_args=False)


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """The outputs are means, with Gaussian noise around them.

    Args:
        noise: The noise's standard deviation, or one for each entry of the last dimension. None
            leaves it for `tune` to estimate. A string says that the network predicts it, as a
            ``(mean, raw)`` pair or in the second half of the last dimension, and what ``raw``
            is: ``"scale"``, ``"log_scale"``, ``"softplus_scale"``, ``"variance"``,
            ``"log_variance"`` or ``"softplus_variance"``.
        output: Picks the means, or the pair, from a dict or tuple of outputs.
    """

    name: ClassVar[str] = "gaussian"
    noise: Spread | str = None
    output: Output = None

    def __post_init__(self) -> None:
        if isinstance(self.noise, str):
            check_choice("noise", self.noise, _NOISE_LINKS)
        elif self.noise is not None:
            object.__setattr__(self, "noise", checked_noise(self.noise))

    @property
    def spread_name(self) -> str | None:
        if self.noise is None:
            return "noise"
        return "temperature" if isinstance(self.noise, str) else None

    def select(self, outputs: Any) -> Any:
        if not isinstance(self.noise, str):
            return super().select(outputs)
        picked = _pick(outputs, self.output)
        if isinstance(picked, Tensor) and picked.shape[-1] % 2 == 0:
            picked = picked.chunk(2, dim=-1)
        if not isinstance(picked, _SEQUENCES) or len(picked) != 2:
            raise SWAGError(
                "With predicted noise the network must return (mean, raw), or one tensor whose "
                "last dimension holds the means and then as many raw values."
            )
        mean, raw = map(_widened, picked)
        return mean, _NOISE_LINKS[self.noise](
            raw if raw.numel() == 1 else match_shape(raw, mean.shape)
        )

    def distribution(self, selected: Any, spread: Any) -> Distribution:
        if isinstance(self.noise, str):
            mean, scale = selected
            return dist.Normal(mean, scale * (spread or 1.0) ** 0.5, validate_args=False)
        # Noise that is not known yet is NaN, so nothing that needs it can pass for a number.
        noise = self.noise or spread or float("nan")
        if not isinstance(noise, tuple):
            return dist.Normal(selected, selected.new_full((), noise), validate_args=False)
        if selected.shape[-1:] != (len(noise),):
            raise SWAGError(
                f"There are {len(noise)} noise scales, for outputs of shape "
                f"{tuple(selected.shape)}. Give one, or one for each entry of the last dimension."
            )
        return dist.Normal(selected, selected.new_tensor(noise), validate_args=False)


@dataclass(frozen=True)
class _Custom(Likelihood):
    name: ClassVar[str] = "custom"
    function: Callable[[Any], Distribution]

    @property
    def spread_name(self) -> None:
        return None

    def select(self, outputs: Any) -> Any:
        return outputs

    def stacked_distribution(self, stacked: Any, spread: Any, scores: bool) -> None:
        return None

    def distribution(self, selected: Any, spread: Any) -> Distribution:
        with validated():
            distribution = self.function(selected)
        if not isinstance(distribution, Distribution):
            raise SWAGError(
                "A likelihood function must return a torch or Pyro distribution, not a "
                f"{type(distribution).__name__}."
            )
        return distribution


@dataclass(frozen=True)
class Unsaved(Likelihood):
    """Stands for a loaded likelihood that held a function, until the user gives it again."""

    name: str  # type: ignore[misc]

    def select(self, outputs: Any) -> Any:
        raise self.error()

    def error(self) -> SWAGError:
        return SWAGError(
            f"This was tuned or saved with a {self.name} likelihood that cannot be rebuilt, "
            "because a file holds no functions, and an older file holds no options either. Pass "
            "the same likelihood= again."
        )


LikelihoodLike = str | Likelihood | Callable[[Any], Distribution]
_BY_NAME: dict[str, Likelihood] = {
    "categorical": Categorical(),
    "bernoulli": Bernoulli(),
    "multilabel": Bernoulli(),
    "gaussian": Gaussian(),
}


def as_likelihood(likelihood: Any) -> Likelihood:
    if isinstance(likelihood, Likelihood):
        return likelihood
    if isinstance(likelihood, type) and issubclass(likelihood, Likelihood):
        return likelihood()
    if callable(likelihood):
        return _Custom(likelihood)
    return _BY_NAME[check_choice("likelihood", likelihood, _BY_NAME)]


def options_of(likelihood: Likelihood) -> dict[str, Any]:
    """The arguments that make `likelihood`, as JSON values."""
    if type(likelihood) not in (Categorical, Bernoulli, Gaussian):
        return {"function": _UNSAVED}
    assert isinstance(likelihood, Categorical | Bernoulli | Gaussian)
    options = {field.name: getattr(likelihood, field.name) for field in fields(likelihood)}
    return {
        name: value if isinstance(value, str | int | float | tuple | None) else _UNSAVED
        for name, value in options.items()
    }


def likelihood_from(
    name: str, options: Mapping[str, Any] | None, deferred: bool = False
) -> Likelihood:
    """The inverse of `options_of`. Files of format 1 hold the name alone, and no options.

    One that cannot be rebuilt is an error, or an `Unsaved` if the error is `deferred`.
    """
    is_known = name in ("categorical", "bernoulli") if options is None else name in _BY_NAME
    if is_known and _UNSAVED not in (options or {}).values():
        return type(_BY_NAME[name])(**(options or {}))
    if deferred:
        return Unsaved(name)
    raise Unsaved(name).error()


_LOSSES: dict[Callable, Likelihood] = {
    functional.cross_entropy: Categorical(),
    functional.nll_loss: Categorical(),  # Log-probabilities are logits too.
    functional.binary_cross_entropy_with_logits: Bernoulli(),
    functional.binary_cross_entropy: Bernoulli(probabilities=True),
    functional.mse_loss: Gaussian(),
    functional.l1_loss: Gaussian(),
    functional.smooth_l1_loss: Gaussian(),
    functional.huber_loss: Gaussian(),
}


class Calls(TorchFunctionMode):
    """Lists the calls of torch's functions that `wanted` picks, with their results."""

    def __init__(self, wanted: Callable[[Callable], bool]) -> None:
        super().__init__()
        self._wanted = wanted
        self.seen: list[tuple[Callable, tuple, dict[str, Any], Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._wanted(func):
            self.seen.append((func, args, kwargs or {}, result))
        return result


@torch.no_grad()
def likelihood_of_loss(loss_fn: Callable, outputs: Any, targets: Any) -> Likelihood | None:
    """What the outputs mean, if `loss_fn` gives them and the targets to one of torch's losses.

    The loss is run once, so it may be a module, or a function that reshapes or adds a penalty.
    """
    with Calls(_LOSSES.__contains__) as calls:
        loss_fn(outputs, targets)
    try:
        ((loss, (inputs, labels, *_), options, _),), own = calls.seen, _single_tensor(outputs)
    except (ValueError, SWAGError):  # No known loss or several, or outputs of an unknown form.
        return None
    if not isinstance(targets, Tensor) or not _same_values(labels, targets):
        return None
    if not isinstance(likelihood := _LOSSES[loss], Categorical):
        return likelihood if _same_values(inputs, own) else None
    table = inputs.movedim(min(1, inputs.dim() - 1), -1).reshape(-1, inputs.shape[:2][-1])
    for dim in (1, -1) if own.dim() > 3 else (-1, 1)[: own.dim()]:
        last = own.movedim(dim, -1)
        forms = [(last, False), (last.log_softmax(-1), False), (last.log(), True)]
        for form, probabilities in forms if last.shape[-1] == table.shape[-1] else ():
            if _same_values(table, form):
                is_default = dim == Categorical().class_dim(own.dim())
                ignored = options.get("ignore_index", -100)
                return Categorical(
                    None if is_default else dim, ignored, probabilities=probabilities
                )
    return None


def _same_values(first: Tensor, second: Tensor) -> bool:
    return first.numel() == second.numel() and torch.allclose(
        first.flatten().float(), second.flatten().float().to(first.device), atol=1e-6
    )


def mean_and_variance(distribution: Distribution) -> tuple[Tensor, Tensor]:
    """For a categorical, those of the one-hot label. NaN where torch has no formula."""
    if isinstance(distribution, torch.distributions.Categorical):
        return distribution.probs, distribution.probs * (1 - distribution.probs)
    try:
        return distribution.mean, distribution.variance
    except NotImplementedError:
        like = next(_parameters(distribution))
        unknown = like.new_full(distribution.batch_shape + distribution.event_shape, torch.nan)
        return unknown, unknown


def task_of(distribution: Distribution) -> str:
    """``"categorical"``, ``"bernoulli"`` or ``"regression"``."""
    if isinstance(distribution, torch.distributions.Independent):
        return task_of(distribution.base_dist)
    if isinstance(distribution, torch.distributions.Categorical | OneHotCategorical):
        return "categorical"
    return "bernoulli" if isinstance(distribution, torch.distributions.Bernoulli) else "regression"


def is_standard(distribution: Distribution) -> bool:
    """Whether it is over labels, or Gaussian, so that its mean and variance define it."""
    if isinstance(distribution, torch.distributions.Independent):
        return is_standard(distribution.base_dist)
    families = torch.distributions
    return isinstance(distribution, families.Categorical | families.Bernoulli | families.Normal)


def entropy_from_moments(task: str, mean: Tensor, variance: Tensor) -> Tensor:
    """Exact for labels. For regression, that of the Gaussian with this variance."""
    if task == "categorical":
        return metrics.entropy(mean)
    if task == "bernoulli":
        return metrics.entropy(torch.stack([mean, 1 - mean], dim=-1))
    return 0.5 * (2 * torch.pi * torch.e * variance).log()


def _parameters(distribution: Distribution) -> Iterator[Tensor]:
    for value in vars(distribution).values():
        if isinstance(value, Distribution):
            yield from _parameters(value)
        elif isinstance(value, Tensor) and value.is_floating_point():
            yield value


def _pick(outputs: Any, output: Output) -> Any:
    if output is None:
        return outputs
    return output(outputs) if callable(output) else outputs[output]


def _single_tensor(outputs: Any) -> Tensor:
    if isinstance(outputs, Mapping):
        keys = [key for key in ("logits", "out") if key in outputs] or list(outputs)
        if len(keys) != 1:
            raise SWAGError(
                f"The network returns a dict with keys {list(outputs)}. Say which to use, as in "
                f"likelihood=Categorical(output={next(iter(outputs), 'key')!r}). {USE_NETWORKS}"
            )
        return _single_tensor(outputs[keys[0]])
    if isinstance(outputs, PackedSequence):
        return pad_packed_sequence(outputs, batch_first=True)[0]
    if isinstance(outputs, _SEQUENCES) and outputs:
        return _single_tensor(outputs[0])
    if not isinstance(outputs, Tensor):
        raise SWAGError(
            f"The network returns a {type(outputs).__name__}. Pass a likelihood with output=, or "
            f"a function from the outputs to a distribution. {USE_NETWORKS}"
        )
    if not outputs.is_floating_point():
        raise SWAGError(
            f"The network returns {outputs.dtype} values, which are neither logits nor means. "
            f"Return those, or pick them with the likelihood's output=. {USE_NETWORKS}"
        )
    return outputs


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(working_dtype(tensor.dtype))
