"""Likelihoods: from a network's outputs to a distribution over targets."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from numbers import Real
from typing import Any, ClassVar

import torch
from pyro import distributions as dist
from torch import Tensor
from torch.distributions import Distribution
from torch.nn import functional
from torch.nn.functional import pad, softplus
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.overrides import TorchFunctionMode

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
    """Base class. `spread` is what `tune` can choose: a temperature or a noise scale.

    Except for a custom one, `distribution` also takes a stack of several draws' outputs.
    """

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

    def restore_layout(self, per_class: Tensor) -> Tensor:
        """Put a tensor shaped like the distribution's mean in the layout of the outputs."""
        return per_class

    def align(
        self, targets: Any, distribution: Any, check: bool = True
    ) -> tuple[Tensor, Tensor | None]:
        """Targets that `distribution` can score, and a mask of those that count.

        Args:
            check: Whether to look at their values, which a tracer cannot do.
        """
        shape = distribution.batch_shape + distribution.event_shape
        if isinstance(distribution, torch.distributions.Categorical):
            logits, ignored = distribution.logits, getattr(self, "ignore_index", None)
            if check:
                targets = class_labels(targets, shape, logits.shape[-1], ignored)
            labels = match_shape(targets, shape).long().to(logits.device)
            scored = None if ignored is None else labels != ignored
            return labels if scored is None else labels * scored, scored
        values = match_shape(targets, shape).to(mean_and_variance(distribution)[0])
        support = distribution.support or dist.constraints.real
        if check and not (values.isfinite().all() and support.check(values).all()):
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
        """The logits, with the classes last."""
        selected = super().select(outputs)
        selected = selected.movedim(self._class_dim(selected.dim()), -1)
        if self.probabilities:
            return selected.clamp_min(torch.finfo(selected.dtype).tiny).log()
        return selected

    def distribution(self, selected: Tensor, spread: Any) -> Distribution:
        if not selected.dim() or selected.shape[-1] < 2:
            raise SWAGError(
                "A categorical likelihood needs two or more outputs per row. For one logit use "
                "likelihood='bernoulli', and for regression likelihood='gaussian'."
            )
        logits = selected / spread if spread else selected
        return dist.Categorical(logits=logits, validate_args=False)

    def align(
        self, targets: Any, distribution: Any, check: bool = True
    ) -> tuple[Tensor, Tensor | None]:
        shape = distribution.logits.shape
        if len(shape) == 3 and shape[1] != shape[2] and as_tensor(targets).shape == shape[::2]:
            raise SWAGError(
                f"Targets of shape {tuple(shape[::2])} suggest that the classes are in another "
                "dimension. For (rows, classes, length), pass likelihood=Categorical(dim=1)."
            )
        if self.shift:
            following = match_shape(targets, shape[:-1]).long()[..., 1:]
            targets = pad(following, (0, 1), value=self.ignore_index)
        return super().align(targets, distribution, check)

    def restore_layout(self, per_class: Tensor) -> Tensor:
        return per_class.movedim(-1, self._class_dim(per_class.dim()))

    def _class_dim(self, rank: int) -> int:
        dim = self.dim if self.dim is not None else (1 if rank > 3 else -1)
        return -1 if dim >= rank - 1 else dim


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
        raw = raw.reshape(()).expand_as(mean) if raw.numel() == 1 else match_shape(raw, mean.shape)
        return mean, _NOISE_LINKS[self.noise](raw)

    def distribution(self, selected: Any, spread: Any) -> Distribution:
        if isinstance(self.noise, str):
            mean, scale = selected
            return dist.Normal(mean, scale * (spread or 1.0) ** 0.5, validate_args=False)
        # Noise that is not known yet is NaN, so nothing that needs it can pass for a number.
        noise = self.noise or spread or float("nan")
        if isinstance(noise, tuple) and selected.shape[-1:] != (len(noise),):
            raise SWAGError(
                f"There are {len(noise)} noise scales, for outputs of shape "
                f"{tuple(selected.shape)}. Give one, or one for each entry of the last dimension."
            )
        return dist.Normal(selected, selected.new_tensor(noise), validate_args=False)


@dataclass(frozen=True)
class Custom(Likelihood):
    """A function from the network's outputs to a distribution."""

    name: ClassVar[str] = "custom"
    function: Callable[[Any], Distribution]

    @property
    def spread_name(self) -> None:
        return None

    def select(self, outputs: Any) -> Any:
        return outputs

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
        return Custom(likelihood)
    return _BY_NAME[check_choice("likelihood", likelihood, _BY_NAME)]


def options_of(likelihood: Likelihood) -> dict[str, Any]:
    """The arguments that make `likelihood`, as JSON values."""
    if type(likelihood) not in (Categorical, Bernoulli, Gaussian):
        return {"function": _UNSAVED}
    return {
        name: value if isinstance(value, str | int | float | tuple | None) else _UNSAVED
        for name, value in vars(likelihood).items()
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
    # torch's losses have the classes in dimension 1. Try each way of reading the outputs.
    scored = inputs.movedim(min(1, inputs.dim() - 1), -1).log_softmax(-1)
    for dim, probabilities in product((None, 1, -1), (False, True)):
        likelihood = Categorical(dim, options["ignore_index"], probabilities=probabilities)
        if _same_values(scored, likelihood.select(own).log_softmax(-1)):
            return likelihood
    return None


def _same_values(first: Tensor, second: Tensor) -> bool:
    """To within the rounding of `first`."""
    tolerance = 8 * torch.finfo(first.dtype).eps if first.is_floating_point() else 0
    first, second = (each.flatten().float().to(first.device) for each in (first, second))
    return first.shape == second.shape and torch.allclose(first, second, tolerance, tolerance)


def entrywise(distribution: Any) -> Any:
    """The distribution of each entry, without the wrappers that join entries or mask them."""
    # A tuple, because torch 2.6 cannot export a union of classes.
    while isinstance(distribution, (torch.distributions.Independent, dist.MaskedDistribution)):
        distribution = distribution.base_dist
    return distribution


def mean_and_variance(distribution: Distribution) -> tuple[Tensor, Tensor]:
    """For a categorical, those of the one-hot label. NaN where torch has no formula."""
    if isinstance(inner := entrywise(distribution), torch.distributions.Categorical):
        return inner.probs, inner.probs * (1 - inner.probs)
    try:
        return distribution.mean, distribution.variance
    except NotImplementedError:
        while hasattr(inner, "base_dist"):
            inner = inner.base_dist
        like = next(x for x in vars(inner).values() if torch.is_tensor(x) and x.is_floating_point())
        unknown = like.new_full(distribution.batch_shape + distribution.event_shape, torch.nan)
        return unknown, unknown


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
