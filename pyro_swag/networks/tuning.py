"""Choosing the width of a posterior on validation data."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..core.checks import check_count
from ..core.errors import DivergenceError, SWAGError
from ..core.memory import check_memory
from .batches import Batch, Batches, BatchParser, Unpack
from .evaluation import DrawRunner
from .likelihoods import Likelihood, LikelihoodLike, Spread, as_likelihood
from .posterior import NetworkPosterior, Tuning

Scales = tuple[float, float]
_MAX_SCALE_RATIO = 4.0**6
_MAX_NOISE_SCALES = 64


class Tunable(NetworkPosterior):
    """A network posterior whose width can be chosen on validation data."""

    @torch.no_grad()
    def tune(
        self,
        batches: Any,
        likelihood: LikelihoodLike = "categorical",
        num_samples: int = 30,
        bn_data: Any = None,
        generator: torch.Generator | None = None,
        *,
        scales: bool = True,
        spread: bool = True,
        antithetic: bool = False,
        unpack: Unpack | None = None,
    ) -> Tuning:
        """Choose the covariance scales, and the temperature or noise, by validation likelihood.

        The choice is kept in `tuning`, applies to everything drawn from now on, and is saved
        with the state. One to two dozen scales are tried, each at the cost of one `predict`,
        whose arguments these are. The outputs of all draws for one scale are held in memory.

        Args:
            batches: Validation inputs and targets that training has not seen.
            scales: Whether to tune the diagonal and low-rank scales.
            spread: Whether to tune the temperature. Unknown Gaussian noise is always estimated:
                for each column of (rows, columns) outputs with up to 64 columns, else for all.
        """
        check_count("num_samples", num_samples)
        model = as_likelihood(likelihood)
        network = self.weights.network
        validation = Batches("batches", batches, BatchParser(network, True, unpack))
        runner = DrawRunner(network, bn_data, unpack)
        device = torch.device("cpu") if generator is None else generator.device
        seed = int(torch.randint(2**62, (), generator=generator, device=device))
        tried: dict[Scales, Tuning] = {}

        def loss(candidate: Scales) -> float:
            if candidate not in tried:
                tuning = Tuning(*candidate) if any(self.default_scales) else Tuning()
                # The same noise for every candidate, so that luck does not decide between them.
                noise = torch.Generator(self.weights.reference().device).manual_seed(seed)
                outputs = _ValidationOutputs(model)
                for draw in self.draws(num_samples, noise, antithetic, tuning):
                    with runner.network(draw) as drawn:
                        outputs.add(runner.outputs(drawn, validation, model), draw.share)
                tried[candidate] = outputs.best_spread(tuning, spread)
            nll = tried[candidate].validation_nll
            return nll if nll is not None and math.isfinite(nll) else math.inf

        best = _search_scales(loss, self.default_scales) if scales else self.default_scales
        if not math.isfinite(loss(best)):
            raise DivergenceError(
                "The validation likelihood is not finite at any scale. Check the batches for NaN."
            )
        self.tuning = tried[best]
        return self.tuning


def _search_scales(loss: Callable[[Scales], float], start: Scales) -> Scales:
    """A pattern search in the logarithm of the scales, in steps of four and then of two."""
    best = start
    moves = [(1, 1), (1, 0), (0, 1)] if all(start) else [(1, 1)]
    for step in (4.0, 2.0):
        for move in moves:
            for factor in (step, 1 / step):
                origin = best
                while True:
                    candidate = (best[0] * factor ** move[0], best[1] * factor ** move[1])
                    ratios = [new / old for new, old in zip(candidate, start, strict=True) if old]
                    in_range = all(1 / _MAX_SCALE_RATIO <= r <= _MAX_SCALE_RATIO for r in ratios)
                    is_hopeless = math.isinf(loss(best)) and factor < 1
                    if not (
                        ratios and in_range and (loss(candidate) < loss(best) - 1e-5 or is_hopeless)
                    ):
                        break
                    best = candidate
                if best != origin:
                    break
    return best


class _ValidationOutputs:
    """Every draw's outputs, so that temperatures can be tried without running the network."""

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood = likelihood
        self.outputs: list[list[Any]] = []
        self.targets: list[tuple[Tensor, Tensor | None]] = []
        self.shares: list[float] = []

    def add(self, results: Iterable[tuple[Batch, Any]], share: float) -> None:
        outputs = []
        for batch, selected in results:
            outputs.append(tree_map_only(Tensor, torch.clone, selected))
            if not self.shares:
                distribution = self.likelihood.distribution(selected, 1.0)
                self.targets.append(self.likelihood.align(batch.targets, distribution))
        if not self.shares:
            size = sum(leaf.nbytes for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor))
            advice = "Tune on fewer validation rows, or with fewer draws."
            check_memory(
                size / share, self.targets[0][0].device, "Holding every draw's outputs", advice
            )
        self.outputs.append(outputs)
        self.shares.append(share)

    def nll(self, spread: Spread) -> float:
        densities = []
        for number, (targets, scored) in enumerate(self.targets):
            each = [
                self.likelihood.distribution(outputs[number], spread).log_prob(targets)
                + math.log(share)
                for outputs, share in zip(self.outputs, self.shares, strict=True)
            ]
            density = torch.stack(each).logsumexp(0)
            densities.append(density.reshape(-1) if scored is None else density[scored])
        joined = torch.cat(densities)
        if not len(joined):
            raise SWAGError("Every validation target is the ignore index, so none can be scored.")
        return -joined.cpu().double().mean().item()

    def best_spread(self, tuning: Tuning, tune_temperature: bool) -> Tuning:
        """`tuning` with the best temperature or noise, and the validation NLL if it is finite."""
        name = self.likelihood.spread_name
        tuning = replace(tuning, likelihood=self.likelihood.name)
        if not math.isfinite(self.nll(1.0)):
            return tuning
        if name == "noise":
            tuning = replace(tuning, noise=tuple(map(self._best_noise, self._residuals())))
        elif name == "temperature" and tune_temperature:
            # Very cold draws become hard votes, which flatter a small validation set.
            tuning = replace(tuning, temperature=_minimise(self.nll, 1.0, (-2.0, 5.0)))
        return replace(tuning, validation_nll=self.nll(tuning.spread(self.likelihood)))

    def _residuals(self) -> Tensor:
        """As (noise scales, draws, targets)."""
        shapes = {mean.shape[1:] for mean in self.outputs[0]}
        shape: tuple[int, ...] = shapes.pop() if len(shapes) == 1 else ()
        width = shape[0] if len(shape) == 1 and shape[0] <= _MAX_NOISE_SCALES else 1
        residuals = [
            torch.stack([outputs[number] - targets for outputs in self.outputs])
            for number, (targets, _) in enumerate(self.targets)
        ]
        columns = [part.reshape(len(part), -1, width) for part in residuals]
        return torch.cat(columns, dim=1).movedim(-1, 0)

    def _best_noise(self, residuals: Tensor) -> float:
        squares = residuals.square()
        log_shares = squares.new_tensor(self.shares).log()[:, None]

        def nll(noise: float) -> float:
            density = (log_shares - squares / (2 * noise**2)).logsumexp(0)
            return math.log(noise) - density.cpu().double().mean().item()

        return _minimise(nll, squares.mean().sqrt().item() or 1e-6, (-5.0, 5.0))


def _minimise(loss: Callable[[float], float], centre: float, shifts: tuple[float, float]) -> float:
    """The best positive number whose logarithm is within `shifts` of that of `centre`."""
    from scipy.optimize import minimize_scalar

    found = minimize_scalar(
        lambda shift: loss(centre * math.exp(shift)),
        bounds=shifts,
        method="bounded",
        options={"xatol": 5e-3},
    )
    return centre * math.exp(found.x)
