"""Choosing the width of a posterior on validation data."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core.errors import DivergenceError, SWAGError, check_count, warn
from ..core.memory import check_memory
from ..core.private import tree_leaves, tree_map_only
from ..core.scale_search import Scales, search_scales
from .batches import Batch, Batches, BatchParser, Unpack
from .evaluation import DrawRunner
from .likelihoods import Likelihood, LikelihoodLike, Spread
from .posterior import NetworkPosterior, Tuning, likelihood_for

#: Outputs with up to this many columns get one noise scale each. Wider ones are usually pixels or
#: time steps, which share one.
MAX_NOISE_SCALES = 64
#: The range of the logarithm of a tuned temperature. Colder draws become hard votes, which flatter
#: a small validation set. At the hot end, every prediction is all but uniform.
LOG_TEMPERATURE_RANGE = (-2.0, 5.0)
#: The range of the logarithm of a tuned noise scale, around that of the residuals' root mean
#: square. It is wide enough never to bind unless the draws alone explain the residuals.
LOG_NOISE_RANGE = (-5.0, 5.0)
#: Where the search for a noise scale is centred if every residual is zero.
SMALLEST_NOISE = 1e-6
#: A temperature or noise scale is found to within this share, far below its sampling error.
SPREAD_TOLERANCE = 5e-3
#: The targets of one row, such as a sentence's tokens, are correlated, so standard errors are
#: taken over rows. Fewer rows than this give no useful one, and then each target counts alone.
MIN_ROWS_FOR_ERROR = 10


class Tunable(NetworkPosterior):
    """A network posterior whose width can be chosen on validation data."""

    #: A baseline's starting width is a guess that `tune` is meant to replace. SWAG's is not.
    _has_published_width = False

    @torch.no_grad()
    def tune(
        self,
        batches: Any,
        likelihood: LikelihoodLike | None = None,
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
        with the state. The likelihood becomes the default wherever one is taken. The published
        scales stay unless others are better by more than a standard error.

        One to two dozen scales are tried, each at the cost of one `predict`, whose arguments
        these are. The outputs of all draws for one scale are held in memory.

        Args:
            batches: Validation inputs and targets that training has not seen.
            scales: Whether to tune the diagonal and low-rank scales.
            spread: Whether to tune the temperature. Unknown Gaussian noise is always estimated:
                for each column of (rows, columns) outputs with up to 64 columns, else for all.
        """
        check_count("num_samples", num_samples)
        model = likelihood_for(self, likelihood)
        network = self.weights.network
        validation = Batches("batches", batches, BatchParser(network, True, unpack))
        runner = DrawRunner(network, bn_data, unpack)
        device = torch.device("cpu") if generator is None else generator.device
        seed = int(torch.randint(2**62, (), generator=generator, device=device))

        def trial(candidate: Scales, mirrored: bool) -> tuple[Tuning, Tensor]:
            diagonal, low_rank = candidate
            tuning = Tuning(diagonal, low_rank) if any(candidate) else Tuning()
            # The same noise for every candidate, so that luck does not decide between them.
            noise = torch.Generator(self.weights.reference().device).manual_seed(seed)
            outputs = _ValidationOutputs(model)
            for draw in self.draws(num_samples, noise, mirrored, tuning):
                with runner.network(draw) as drawn:
                    outputs.add(runner.outputs(drawn, validation, model), draw.share)
            tuning = outputs.best_spread(tuning.under(model), spread)
            return tuning, outputs.row_losses(tuning.spread(model))

        published = self.default_scales
        best, wants_no_width = trial(published, antithetic)[0], False
        if scales and any(published):
            # The mean of independent draws misses the true one, by an error that all rows share
            # and that shrinks with the scales. It would pass for a gain; mirrored pairs cancel it.
            choice = search_scales(lambda candidate: trial(candidate, True)[1], published)
            if choice.scales != published:
                found = trial(choice.scales, antithetic)[0]
                if _loss(found) < _loss(best):
                    best, wants_no_width = found, choice.wants_no_width
        if best.validation_nll is None:
            raise DivergenceError(
                "The validation likelihood is not finite at any scale. Check the batches for NaN."
            )
        self.tuning = best
        if wants_no_width and self._has_published_width:
            warn(
                "The validation data are predicted as well by the mean weights as by any spread "
                "around them, so tune() made the posterior very narrow. Its epistemic uncertainty "
                "will now be close to zero, also far from the data. To keep the published width, "
                "tune with scales=False."
            )
        return self.tuning


def _loss(tuning: Tuning) -> float:
    return math.inf if tuning.validation_nll is None else tuning.validation_nll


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

    def row_losses(self, spread: Spread) -> Tensor:
        """Each row's loss, scaled so that their mean is the NLL for each target."""
        totals, counts, each = [], [], []
        for number, (targets, scored) in enumerate(self.targets):
            densities = [
                self.likelihood.distribution(outputs[number], spread).log_prob(targets)
                + math.log(share)
                for outputs, share in zip(self.outputs, self.shares, strict=True)
            ]
            losses = -torch.atleast_1d(torch.stack(densities).logsumexp(0)).cpu().double()
            losses = losses.reshape(len(losses), -1)
            mask = torch.ones_like(losses, dtype=torch.bool) if scored is None else scored.cpu()
            mask = mask.reshape(losses.shape)
            totals.append(losses.masked_fill(~mask, 0).sum(1))
            counts.append(mask.sum(1))
            each.append(losses[mask])
        total, count = torch.cat(totals), torch.cat(counts)
        total, count = total[count > 0], count[count > 0]
        if not len(count):
            raise SWAGError("Every validation target is the ignore index, so none can be scored.")
        if len(count) < MIN_ROWS_FOR_ERROR:
            return torch.cat(each)
        return total / count.double().mean()

    def nll(self, spread: Spread) -> float:
        return self.row_losses(spread).mean().item()

    def best_spread(self, tuning: Tuning, tune_temperature: bool) -> Tuning:
        """`tuning` with the best temperature or noise, and the validation NLL if it is finite."""
        name = self.likelihood.spread_name
        if not math.isfinite(self.nll(1.0)):
            return tuning
        if name == "noise":
            tuning = replace(tuning, noise=tuple(map(self._best_noise, self._residuals())))
        elif name == "temperature" and tune_temperature:
            temperature = _minimise(self.nll, 1.0, LOG_TEMPERATURE_RANGE)
            tuning = replace(tuning, temperature=temperature)
        nll = self.nll(tuning.spread(self.likelihood))
        return replace(tuning, validation_nll=nll if math.isfinite(nll) else None)

    def _residuals(self) -> Tensor:
        """As (noise scales, draws, targets)."""
        shapes = {mean.shape[1:] for mean in self.outputs[0]}
        shape: tuple[int, ...] = shapes.pop() if len(shapes) == 1 else ()
        width = shape[0] if len(shape) == 1 and shape[0] <= MAX_NOISE_SCALES else 1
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

        centre = squares.mean().sqrt().item() or SMALLEST_NOISE
        return _minimise(nll, centre, LOG_NOISE_RANGE)


def _minimise(loss: Callable[[float], float], centre: float, shifts: tuple[float, float]) -> float:
    """The best positive number whose logarithm is within `shifts` of that of `centre`."""
    from scipy.optimize import minimize_scalar

    found = minimize_scalar(
        lambda shift: loss(centre * math.exp(shift)),
        bounds=shifts,
        method="bounded",
        options={"xatol": SPREAD_TOLERANCE},
    )
    return centre * math.exp(found.x)
