"""Any distribution over a network's weights: what `predict` needs of it, and how it is tuned."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from tqdm.auto import tqdm

from ..core.errors import DivergenceError, SWAGError, check_count, warn
from ..core.memory import check_memory
from ..core.mixture import Mixture
from ..core.private import tree_leaves, tree_map, tree_map_only
from ..core.randomness import draw_seed, uniform
from .batches import Batches, Unpack
from .draws import Draw, Drawing, Tuning
from .evaluation import DrawRunner, likelihood_for
from .likelihoods import Likelihood, LikelihoodLike, Spread, checked_noise
from .tuning import choose_centre, choose_scales, choose_share, mean_loss
from .weights import NetworkWeights

#: Outputs with up to this many columns get one noise scale each. Wider ones are usually pixels or
#: time steps, which share one.
MAX_NOISE_SCALES = 64
#: The range of the logarithm of a tuned temperature. Colder draws become hard votes, which flatter
#: a small validation set. At the hot end, every prediction is all but uniform.
LOG_TEMPERATURE_RANGE = (-2.0, 5.0)
#: The range of the logarithm of a tuned noise scale, around the residuals' root mean square.
LOG_NOISE_RANGE = (-5.0, 1.0)
#: Where the search for a noise scale is centred if every residual is zero.
SMALLEST_NOISE = 1e-6
#: A temperature or noise scale is found to within this share, below its sampling error.
SPREAD_TOLERANCE = 0.02
#: The targets of one row, such as a sentence's tokens, are correlated, so standard errors are
#: taken over rows. Fewer rows than this give no useful one, and then each target counts alone.
MIN_ROWS_FOR_ERROR = 10
#: Draws whose variance is this much below the published one predict as their centre does.
NO_WIDTH = 200


class NetworkPosterior:
    """A source of weight draws. Subclasses give `weights`, `tuning`, `_draws` and `posterior`."""

    weights: NetworkWeights
    tuning: Tuning
    #: A baseline's starting width is a guess that `tune` is meant to replace. SWAG's is not.
    _has_published_width = False

    @property
    def default_scales(self) -> tuple[float, float]:
        """The untuned diagonal and low-rank scales; zero for a part that it does not have."""
        return 0.0, 0.0

    @property
    def centres(self) -> tuple[str, ...]:
        """The points among which `tune` chooses the centre. The first is the default."""
        return ("mean",)

    @property
    def num_restarts(self) -> int:
        """How many restarts the draws come from, besides the Gaussian."""
        return 0

    def draws(
        self,
        num_samples: int,
        generator: torch.Generator | None = None,
        antithetic: bool = False,
        tuning: Tuning | None = None,
    ) -> Iterator[Draw]:
        """About `num_samples` draws, under `tuning` if given and else under its own."""
        return self._draws(Drawing(num_samples, generator, antithetic, tuning or self.tuning))

    def _draws(self, wanted: Drawing) -> Iterator[Draw]:
        raise NotImplementedError

    def posterior(self, *, tuning: Tuning | None = None) -> Distribution:
        """The distribution of the flat weights without any restarts, under `tuning` if given."""
        raise NotImplementedError

    def distribution(self, *, tuning: Tuning | None = None) -> Distribution:
        """The distribution that draws come from: `posterior`, mixed with any restarts."""
        return self.posterior(tuning=tuning)

    def networks(
        self,
        n: int = 30,
        bn_data: Any = None,
        generator: torch.Generator | None = None,
        *,
        unpack: Unpack | None = None,
    ) -> Iterator[nn.Module]:
        """`n` copies of the network, in eval mode, each under its own draw of the weights.

        They are ordinary modules, for work whose outputs `predict` cannot average, such as
        generating text or detecting objects. Each is made when it is asked for, shares nothing
        with your network or with the others, and has the same weight in an average. A tuned
        temperature or noise is not part of them. The other arguments are those of `predict`.
        """
        runner = DrawRunner(bn_data, unpack)
        draws = self.draws(check_count("n", n), generator)
        return map(runner.copy, _resampled(draws, n, generator))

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
        batch_size: int | None = None,
        unpack: Unpack | None = None,
        progress: bool = True,
    ) -> Tuning:
        """Choose the centre, the width, and the temperature or noise, by validation likelihood.

        The choice is kept in `tuning`, applies to everything drawn from now on, and is saved
        with the state. The likelihood becomes the default wherever one is taken. It costs at
        most eight calls of `predict`, whose arguments these are, and holds about `num_samples`
        draws' outputs in memory.

        Args:
            batches: Validation inputs and targets that training has not seen.
            scales: Whether to tune the weights' distribution: the centre, the diagonal and
                low-rank scales, and the restarts' share.
            spread: Whether to tune the temperature. Unknown Gaussian noise is always estimated:
                for each column of (rows, columns) outputs with up to 64 columns, else for all.
            progress: Whether to show a progress bar once tuning has taken a second.
        """
        check_count("num_samples", num_samples)
        rows = self.weights.batches(
            "batches", batches, labelled=True, unpack=unpack, batch_size=batch_size
        )
        model = likelihood_for(self, likelihood, rows)
        runner = DrawRunner(bn_data, unpack, batch_size)
        with tqdm(desc="tune", unit=" draws", disable=not progress, delay=1) as bar:
            validation = _Validation(self, rows, runner, model, spread, generator, bar.update)
            tuning = Tuning(*self.default_scales) if any(self.default_scales) else Tuning()
            if scales:
                tuning = self._chosen(tuning, validation, num_samples)
            found, losses = validation.losses(validation.run(tuning, num_samples, antithetic))
        if mean_loss(losses) == math.inf:
            raise DivergenceError(
                "The validation likelihood is not finite at any scale. Check the batches for NaN."
            )
        spreads: Any = {model.spread_name: found} if model.spread_name else {}
        self.tuning = replace(tuning.under(model), **spreads, validation_nll=mean_loss(losses))
        self.weights.likelihood = model
        width = (tuning.diagonal_scale or 0) + (tuning.low_rank_scale or 0)
        is_narrow = NO_WIDTH * width < sum(self.default_scales) and not tuning.restart_share
        if is_narrow and self._has_published_width:
            warn(
                "The validation data are predicted as well by the mean weights as by any spread "
                "around them, so tune() made the posterior very narrow. Its epistemic uncertainty "
                "will now be close to zero, also far from the data. Add restarts with explore(), "
                "or keep the published width by tuning with scales=False."
            )
        return self.tuning

    def _chosen(self, start: Tuning, validation: "_Validation", num_samples: int) -> Tuning:
        @lru_cache(1)
        def main(centre: str | None, scales: tuple[float, ...], count: int) -> _Outputs:
            # The mean of independent draws misses the true one, by an error that all rows share
            # and that shrinks with the scales. It would pass for a gain; mirrored pairs cancel it.
            tuning = Tuning(scales[0], scales[1], centre=centre, restart_share=0.0)
            return validation.run(tuning, count, True)

        def losses(*arguments: Any) -> Tensor:
            return validation.losses(main(*arguments))[1]

        centre, count = None, 2 * max(1, num_samples // 5)
        if len(self.centres) > 1:
            centre = choose_centre({name: losses(name, (0.0, 0.0), 1) for name in self.centres})
        scales = choose_scales(lambda scales: losses(centre, scales, count), self.default_scales)
        tuning = replace(Tuning(scales[0], scales[1]) if any(scales) else start, centre=centre)
        if not self.num_restarts:
            return tuning
        gaussian = main(centre, scales, count)
        restarts = validation.run(replace(tuning, restart_share=1.0), num_samples // 2 or 1)
        share = choose_share(lambda share: validation.losses(gaussian.mixed(restarts, share))[1])
        return replace(tuning, restart_share=share)

    def _known_likelihood(self) -> Likelihood | None:
        """The likelihood that it was tuned or fitted with, if any."""
        return self.tuning.tuned_likelihood()


class PosteriorMixture(NetworkPosterior):
    """Gives each member the same weight, however the draws divide among them.

    Until the mixture itself is tuned, each member's own tuning applies.
    """

    def __init__(self, members: Sequence[NetworkPosterior]) -> None:
        self.members = list(members)
        if not self.members:
            raise SWAGError("A mixture needs at least one member.")
        self.weights = self.members[0].weights
        self.tuning = Tuning()
        self._has_published_width = any(member._has_published_width for member in self.members)

    @property
    def default_scales(self) -> tuple[float, float]:
        return self.members[0].default_scales

    @property
    def centres(self) -> tuple[str, ...]:
        names = self.members[0].centres
        return tuple(name for name in names if all(name in m.centres for m in self.members))

    @property
    def num_restarts(self) -> int:
        return sum(member.num_restarts for member in self.members)

    def _draws(self, wanted: Drawing) -> Iterator[Draw]:
        each, extra = divmod(wanted.num_samples, len(self.members))
        tuning = self._shared(wanted.tuning)
        for number, member in enumerate(self.members):
            count = max(1, each + (number < extra))
            for draw in member.draws(count, wanted.generator, wanted.antithetic, tuning):
                yield replace(draw, share=draw.share / len(self.members))

    def posterior(self, *, tuning: Tuning | None = None) -> Mixture:
        """The mixture over the flat weights. The members must share one architecture."""
        self._check_one_layout()
        return Mixture([m.posterior(tuning=self._shared(tuning)) for m in self.members])

    def distribution(self, *, tuning: Tuning | None = None) -> Mixture:
        self._check_one_layout()
        return Mixture([m.distribution(tuning=self._shared(tuning)) for m in self.members])

    def _known_likelihood(self) -> Likelihood | None:
        if own := super()._known_likelihood():
            return own
        each = (member._known_likelihood() or member.weights.likelihood for member in self.members)
        known = list(filter(None, each))
        if others := [likelihood for likelihood in known if likelihood != known[0]]:
            raise SWAGError(
                f"The members have different likelihoods, {known[0]} and {others[0]}. Pass "
                "likelihood= to say which one applies."
            )
        return next(iter(known), None)

    def _shared(self, tuning: Tuning | None) -> Tuning | None:
        return None if (tuning := tuning or self.tuning) == Tuning() else tuning

    def _check_one_layout(self) -> None:
        if any(m.weights.layout.shapes != self.weights.layout.shapes for m in self.members):
            raise SWAGError(
                "The members have different architectures, so their weights have no common "
                "distribution. predict() still averages them."
            )
        if len({member.weights.reference().device for member in self.members}) > 1:
            raise SWAGError(
                "The members are on different devices. Move their networks to one device for a "
                "common distribution. predict() averages them where they are."
            )


def _resampled(
    draws: Iterable[Draw], count: int, generator: torch.Generator | None
) -> Iterator[Draw]:
    """Exactly `count` of `draws` that weigh the same, by systematic resampling."""
    offset, total, given = cache(partial(uniform, generator)), 0.0, 0
    for draw in draws:
        total += draw.share * count
        due = round(total) if math.isclose(total, round(total)) else int(total + offset())
        yield from [draw] * (due - given)
        given = due


class _Outputs(NamedTuple):
    """Some draws' outputs, as a list of batches for each draw, and the draws' shares."""

    draws: list[list[Any]]
    shares: list[float]

    def mixed(self, other: "_Outputs", share: float) -> "_Outputs":
        if not share:
            return self
        shares = [(1 - share) * own for own in self.shares] + [share * s for s in other.shares]
        return _Outputs(self.draws + other.draws, shares)


class _Validation:
    """Scores validation rows. Outputs are kept, so trying a temperature runs no network."""

    def __init__(
        self,
        posterior: NetworkPosterior,
        batches: Batches,
        runner: DrawRunner,
        likelihood: Likelihood,
        tunes_temperature: bool,
        generator: torch.Generator | None,
        advance: Callable[[], object],
    ) -> None:
        self.posterior, self.batches, self.runner = posterior, batches, runner
        self.likelihood, self.tunes_temperature = likelihood, tunes_temperature
        self.seed, self.advance = draw_seed(generator), advance
        #: For each batch, its targets and a mask of those that count.
        self.targets: list[tuple[Tensor, Tensor | None]] = []

    def run(self, tuning: Tuning, count: int, mirrored: bool = False) -> _Outputs:
        """The outputs of `count` draws, from the same random numbers at each call."""
        found, likelihood = _Outputs([], []), self.likelihood
        device = self.posterior.weights.reference().device
        noise = torch.Generator(device).manual_seed(self.seed)
        for draw in self.posterior.draws(count, noise, mirrored, tuning):
            found.draws.append(kept := [])
            found.shares.append(draw.share)
            with self.runner.network(draw) as network:
                for batch, selected in self.runner.outputs(network, self.batches, likelihood):
                    kept.append(tree_map_only(Tensor, torch.clone, selected))
                    if len(kept) > len(self.targets):
                        unit = likelihood.distribution(selected, 1.0)
                        self.targets.append(likelihood.align(batch.targets, unit))
            size = sum(leaf.nbytes for leaf in tree_leaves(kept) if isinstance(leaf, Tensor))
            what = f"Holding the outputs of num_samples={count:,} draws"
            check_memory(size * count, device, what, "Tune on fewer rows, or with fewer draws.")
            self.advance()
        return found

    def losses(self, outputs: _Outputs) -> tuple[Spread, Tensor]:
        """The best temperature or noise, and each row's loss under it."""
        spread: Spread = None
        if self.likelihood.spread_name == "noise":
            columns = self._residuals(outputs)
            spread = checked_noise([_best_noise(each, outputs.shares) for each in columns])
        elif self.likelihood.spread_name == "temperature" and self.tunes_temperature:
            spread = _best(lambda t: mean_loss(self._row_losses(outputs, t)), LOG_TEMPERATURE_RANGE)
        return spread, self._row_losses(outputs, spread)

    def _row_losses(self, outputs: _Outputs, spread: Spread) -> Tensor:
        """Scaled so that their mean is the NLL for each target."""
        totals, counts, each = [], [], []
        for number, (targets, scored) in enumerate(self.targets):
            densities = self._log_densities([own[number] for own in outputs.draws], targets, spread)
            densities = densities.reshape(len(densities), len(torch.atleast_1d(densities[0])), -1)
            log_shares = densities.new_tensor(outputs.shares).log()[:, None, None]
            losses = -(densities + log_shares).logsumexp(0).cpu().double()
            mask = torch.ones_like(losses, dtype=torch.bool) if scored is None else scored.cpu()
            mask = mask.reshape(losses.shape)
            totals.append(losses.masked_fill(~mask, 0).sum(1))
            counts.append(mask.sum(1))
            each.append(losses[mask])
        total, count = torch.cat(totals), torch.cat(counts)
        total, count = total[count > 0], count[count > 0]
        if not len(count):
            raise SWAGError("Every validation target is the ignore index, so none can be scored.")
        return torch.cat(each) if len(count) < MIN_ROWS_FOR_ERROR else total / count.double().mean()

    def _log_densities(self, parts: list[Any], targets: Tensor, spread: Spread) -> Tensor:
        """Of one batch's targets under each draw's outputs, with draws first."""
        distribution = self.likelihood.distribution
        if self.likelihood.name == "custom":
            return torch.stack([distribution(part, spread).log_prob(targets) for part in parts])
        stacked = tree_map(lambda *tensors: torch.stack(tensors), *parts)
        return distribution(stacked, spread).log_prob(targets)

    def _residuals(self, outputs: _Outputs) -> Tensor:
        """As (noise scales, draws, targets)."""
        shapes = {mean.shape[1:] for mean in outputs.draws[0]}
        shape: tuple[int, ...] = shapes.pop() if len(shapes) == 1 else ()
        width = shape[0] if len(shape) == 1 and shape[0] <= MAX_NOISE_SCALES else 1
        by_batch = zip(zip(*outputs.draws, strict=True), self.targets, strict=True)
        residuals = [torch.stack(draws) - targets for draws, (targets, _) in by_batch]
        columns = [part.reshape(len(part), -1, width) for part in residuals]
        return torch.cat(columns, dim=1).movedim(-1, 0)


def _best_noise(residuals: Tensor, shares: list[float]) -> float:
    squares, weights = residuals.square(), residuals.new_tensor(shares)
    typical = (weights @ squares).mean().sqrt().nan_to_num(1, 1).item() or SMALLEST_NOISE

    def loss(factor: float) -> float:
        density = (weights.log()[:, None] - squares / (2 * (factor * typical) ** 2)).logsumexp(0)
        return math.log(factor) + mean_loss(-density.cpu().double())

    return typical * _best(loss, LOG_NOISE_RANGE)


def _best(loss: Callable[[float], float], log_range: tuple[float, float]) -> float:
    """The factor with the lowest loss, by Brent's method on its logarithm."""
    from scipy.optimize import fminbound

    def finite(shift: float) -> float:
        return min(loss(math.exp(shift)), torch.finfo(torch.float32).max)

    return math.exp(fminbound(finite, *log_range, xtol=SPREAD_TOLERANCE))
