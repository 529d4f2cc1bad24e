"""Training flat weights, and restarting them from a kick, for collectors and guides alike.

One trajectory never moves in the directions that the data leave free. A restart adds noise to the
trained weights and trains again, which undoes the noise where the data object and leaves it
elsewhere. Sakai, Tsuge and Hasegawa's "Noisy Deep Ensemble" (2025) is close to this.
"""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ..core.errors import TooLargeError, check_count, warn
from ..core.layout import FlatLayout
from ..core.memory import check_memory
from ..core.randomness import noise_like
from .optimisers import Adam, Decaying, Muon, Stepper


class Style(NamedTuple):
    """How restarts run. The defaults are for a large network, whose few restarts run in turn.

    Attributes:
        number: How many there are, unless the user says.
        kick: The largest kick.
        lost: The share of the weights' variance that a kick of one takes away.
        noise: What it adds, as a share of their standard deviation.
        rate: The first rate, as a share of their sizes. A kick below one lowers it, by its square.
        decay: How far weight decay alone would lower the logarithm of a matrix over a restart.
        pace: How many ordinary steps each of its own is worth, in undoing a kick.
    """

    number: int = 3
    kick: float = 1.0
    lost: float = 0.75
    noise: float = 0.75**0.5
    rate: float = 0.1
    decay: float = 0.0
    pace: float = 1.0


#: A small network's restarts run side by side, by Adam, and are enough to risk bold kicks.
SIDE_BY_SIDE = Style(number=15, kick=10.0, rate=0.2, pace=6.0)
#: Their Adam must soon forget a kick's enormous gradients, or its later steps would be too short.
KICK_FORGETTING = 0.1
#: Labels reward ever larger weights, and a classifier predicts better from small ones. A regression
#: does not, and needs the kick to stay in the directions that its data leave free.
CLASSIFIER = Style(lost=0.94, noise=0.6, rate=0.2, decay=2.0, pace=2.0)
#: A shorter restart decays less, since its weights could not grow back.
DECAY_STEPS = 200
#: Restarts run side by side if each then gets this share of the budget's steps.
LEAST_SHARE = 0.25
MOST_RESTARTS = 1000
#: A forward pass of about this many operations costs as much as the overhead of a training step.
OVERHEAD_OPERATIONS = 3e6
#: A step by Muon costs this many ordinary ones, and as much as these operations for each weight.
MUON_STEPS, MUON_OPERATIONS = 1.15, 120
#: Undoing a kick of one takes about as many steps as the square root of the number of weights, and
#: at least these. So the kick is gentle in a short fine-tuning of a large network, which could not
#: learn its pretrained features again. A few trials then look for a larger kick that leaves the
#: network working even before it has trained. How large that is depends mostly on its depth.
STEPS_PER_KICK, KICK_TRIALS, TRIAL_WIDTH = 75, 3, 3
#: A kick above one may raise the loss by this many times what having no weights would. The same
#: trials find it, since depth or an exponential link soon makes a loss that no training can undo.
MOST_DAMAGE = 1e4
#: Side by side, the largest kick is this many times the smallest.
KICK_RANGE = 3.0
#: A restart is kept if it regains the first share of the loss that having no weights would cost.
#: Below the second share, the next kick is smaller.
RECOVERED, WELL_RECOVERED = 2 / 3, 0.85


class Objective(Protocol):
    """A training loss, as a function of each row of a (points, weights) tensor."""

    def gradients(self, points: Tensor, progress: float) -> Tensor:
        """On the next minibatch, when this share of a run's steps is over."""

    def losses(self, points: Tensor) -> Tensor:
        """On a few minibatches, which are the same at each call."""

    def statistics(self) -> dict[str, Tensor]:
        """The buffers that training has changed since the last call, which resets them."""

    def operations(self, point: Tensor) -> float:
        """The arithmetic of a forward pass; infinite if points cannot run side by side."""


def annealed(
    objective: Objective, points: Tensor, stepper: Stepper, steps: int, advance: Callable[[], Any]
) -> Tensor:
    """Where `points` end after the rates of a new `stepper` have fallen linearly to zero."""
    points = points.clone()
    for step in range(steps):
        stepper.step(points, objective.gradients(points, step / steps), 1 - step / steps)
        advance()
    return points


class Restart(NamedTuple):
    """Flat weights, and the buffers that were trained with them."""

    point: Tensor
    buffers: dict[str, Tensor]


class Sizes(NamedTuple):
    """For each flat weight, its tensor's mean and standard deviation, and its unit for a rate.

    Kicks are relative to the standard deviation, so gains that are all near one stay so.
    """

    means: Tensor
    spreads: Tensor
    units: Tensor
    layout: FlatLayout
    matrices: list[str]

    @classmethod
    def of(cls, point: Tensor, layout: FlatLayout, names: Collection[str] = ()) -> "Sizes":
        """For the tensors in `layout`, or those of them in `names`. The rest never moves."""
        flats = point.clone(), torch.zeros_like(point), torch.zeros_like(point)
        means, spreads, units = map(layout.unflatten, flats)
        moved = [name for name in names or means if means[name].numel()]
        found = {name: torch.std_mean(means[name], correction=0) for name in moved}
        usual = torch.stack([spread for spread, _ in found.values()]).median()
        for name, (spread, mean) in found.items():
            means[name].fill_(mean)
            spreads[name].fill_(spread)
            # A bias may have one entry, or be near zero, and must still follow the other weights.
            units[name].fill_(max(spread, mean.abs() / 10, usual * (means[name].dim() < 2)))
        return cls(*flats, layout, [name for name in moved if means[name].dim() > 1])

    def tamed(self) -> "Sizes":
        """With matrices more like fresh ones: centred, and no larger, but cut by half at most.

        Training without decay leaves them large, and often negative on average. A wide layer that
        was kicked and trained in proportion would have all its units switched off.
        """
        factors = self.layout.unflatten(flat := torch.ones_like(self.units))
        for name, units in self.layout.unflatten(self.units).items():
            if name in self.matrices:
                torch.clamp(units[0].numel() ** -0.5 / units, 0.5, 1, out=factors[name])
        is_weight = self.means.abs() < self.spreads * self.layout.mask(self.matrices, flat)
        means = self.means.masked_fill(is_weight, 0)
        return self._replace(means=means, spreads=self.spreads * flat, units=self.units * flat)


def check_restarts(count: int | None, point: Tensor, size: int) -> None:
    """Refuse now a number of restarts, of `size` weights like `point`, that cannot be held."""
    if count is None or not check_count("restarts", count, 0):
        return
    if count > MOST_RESTARTS:
        raise TooLargeError(
            f"restarts={count:,} is above the limit of {MOST_RESTARTS:,}. A prediction uses only "
            "half as many as it has draws, so ask for fewer."
        )
    needed = count * size * point.element_size()
    check_memory(needed, point.device, f"restarts={count:,}", "Ask for fewer restarts.")


def counted_operations(forward: Callable[[], object], size: int) -> float:
    """The operations of `forward`'s products, with an allowance for Adam's on `size` weights."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        forward()
    return counter.get_total_flops() + 30 * size


class Explorer:
    """Plans restarts from `centre` that cost about as much as `budget` ordinary steps.

    A `count` other than the default leaves each restart as long, and so changes the cost.

    Attributes:
        width: How many restarts run side by side.
        steps: The length of each.
        kick: The size of the next kick.
    """

    def __init__(
        self,
        objective: Objective,
        centre: Tensor,
        sizes: Sizes,
        budget: float,
        count: int | None,
        has_labels: bool,
    ) -> None:
        work = objective.operations(centre) / OVERHEAD_OPERATIONS
        # Running side by side doubles the overhead, and multiplies the work.
        share = (1 + work) / (2 + SIDE_BY_SIDE.number * work)
        if share > LEAST_SHARE:
            style, self.width = SIDE_BY_SIDE, SIDE_BY_SIDE.number
        else:
            style, self.width = CLASSIFIER if has_labels else Style(), 1
            cost = MUON_STEPS + MUON_OPERATIONS * len(centre) / OVERHEAD_OPERATIONS / (1 + work)
            share = 1 / (style.number * cost)
        self.objective, self.centre, self.style = objective, centre, style
        self.sizes = sizes.tamed() if style is CLASSIFIER else sizes
        self.steps = max(1, round(budget * share))
        self.count = style.number if count is None else count
        needed = max(STEPS_PER_KICK, len(centre) ** 0.5) / style.pace
        self.kick = min(style.kick, (self.steps / needed) ** 0.5)

    @property
    def total_steps(self) -> int:
        return self.steps * -(-self.count // self.width)

    def run(self, generator: torch.Generator, advance: Callable[[], object]) -> Iterator[Restart]:
        """Each restart that recovers, as soon as it ends."""
        objective, done, kept = self.objective, 0, 0
        best, worst = (float(objective.losses(p[None])) for p in (self.centre, self.sizes.means))

        def regained(points: Tensor) -> list[float]:
            gap = max(abs(worst - best), 1e-30)
            return [1 - (loss - best) / gap for loss in objective.losses(points).tolist()]

        least, most = sorted((self.kick, 1.0))
        bearable = RECOVERED if self.kick < 1 else -MOST_DAMAGE
        for _ in range(KICK_TRIALS if self.count and least < most else 0):
            trial, shape = (least * most) ** 0.5, (min(self.width, TRIAL_WIDTH), 1)
            shares = regained(self._kicked(self.centre.new_full(shape, trial), generator))
            least, most = (trial, most) if all(s >= bearable for s in shares) else (least, trial)
        self.kick = least
        # If none recovers, as many are tried again, since the kick has fallen by then.
        while done < self.count or (not kept and done < 2 * self.count):
            # Side by side there is no learning from the last kick, so they span a range.
            number = min(self.width, self.count - done % self.count)
            kicks = [[self.kick * KICK_RANGE ** (-n / number)] for n in range(number)]
            objective.statistics()
            points = self._trained(self.centre.new_tensor(kicks), generator, advance)
            buffers, shares = objective.statistics(), regained(points)
            recovered = [p for p, share in zip(points, shares, strict=True) if share >= RECOVERED]
            yield from (Restart(point.clone(), buffers) for point in recovered)
            done, kept = done + number, kept + len(recovered)
            if not any(share >= WELL_RECOVERED for share in shares):
                self.kick *= 0.7 if recovered else 0.4
        if done and not kept:
            warn(
                "No restart trained back to a low loss, so there are none, and the error bars may "
                "not grow away from the data. Standardise the inputs, or allow more epochs."
            )

    def stepper(self, shares: Tensor) -> Stepper:
        """For points that train at a column of `shares` of the usual rate."""
        sizes, rates = self.sizes, shares * self.style.rate * self.sizes.units
        if self.style is SIDE_BY_SIDE:
            return Adam(rates, KICK_FORGETTING)
        muon = Muon(rates, sizes.layout, sizes.matrices)
        decay = sizes.layout.mask(sizes.matrices, self.centre) * shares
        decay *= 1 - math.exp(-2 * self.style.decay / max(self.steps, DECAY_STEPS))
        return Decaying(muon, sizes.means, decay) if self.style.decay else muon

    def _kicked(self, kicks: Tensor, generator: torch.Generator) -> Tensor:
        sizes = self.sizes
        noise = noise_like(self.centre, len(kicks), len(self.centre), generator=generator)
        kept = (1 - self.style.lost * kicks.clamp_max(1).square()).sqrt()
        noise *= self.style.noise * kicks * sizes.spreads
        return sizes.means + kept * (self.centre - sizes.means) + noise

    def _trained(
        self, kicks: Tensor, generator: torch.Generator, advance: Callable[[], object]
    ) -> Tensor:
        starts, stepper = self._kicked(kicks, generator), self.stepper(kicks.clamp_max(1).square())
        return annealed(self.objective, starts, stepper, self.steps, advance)
