"""Training flat weights, and restarting them from a kick, for collectors and guides alike.

One trajectory never moves in the directions that the data leave free. A restart adds noise to the
trained weights and trains again, which undoes the noise where the data object and leaves it
elsewhere. Sakai, Tsuge and Hasegawa's "Noisy Deep Ensemble" (2025) is close to this.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ..core.errors import TooLargeError, check_count, warn
from ..core.layout import FlatLayout
from ..core.memory import check_memory
from ..core.randomness import noise_like

#: Adam's momentum, and the share that its second moment forgets a step (Kingma and Ba, 2015).
MOMENTUM, FORGETTING = 0.9, 0.001
#: A new optimiser's rate rises over this many steps, while it learns the size of the gradients.
RAMP_STEPS = 10
#: Those two for a statistical model, which must soon forget a distant start's enormous gradients.
BRISK = 0.05, 1

#: The restarts of a large network, which run in turn, and of a small one, which run side by side.
IN_TURN, SIDE_BY_SIDE = 4, 15
MOST_RESTARTS = 1000
#: A forward pass of about this many operations costs as much as the overhead of a training step.
OVERHEAD_OPERATIONS = 3e6
#: A kick of one leaves a quarter of the weights' variance. Undoing it takes about as many steps as
#: the square root of the number of weights, and at least these. So the kick is gentle in a short
#: fine-tuning of a large network, which could not learn its pretrained features again.
STEPS_PER_KICK = 75
#: The largest kicks in turn and side by side, where there are restarts enough to risk some.
KICK, BOLD_KICK = 1.0, 4.0
#: Side by side, the largest kick is this many times the smallest.
KICK_RANGE = 3.0
#: Their first rates, as shares of the weights' sizes. A kick below one lowers them, by its square.
RATE, BOLD_RATE = 0.05, 0.2
#: A restart is kept if it regains the first share of the loss that having no weights would cost.
#: Below the second share, the next kick is smaller.
RECOVERED, WELL_RECOVERED = 2 / 3, 0.85


class Objective(Protocol):
    """A training loss, as a function of each row of a (points, weights) tensor."""

    def gradients(self, points: Tensor) -> Tensor:
        """On the next minibatch."""

    def losses(self, points: Tensor) -> Tensor:
        """On a few minibatches, which are the same at each call."""

    def statistics(self) -> dict[str, Tensor]:
        """The buffers that training has changed since the last call, which resets them."""

    def operations(self, point: Tensor) -> float:
        """The arithmetic of a forward pass; infinite if points cannot run side by side."""


class Adam:
    """Adam at a multiple of `units` for each coordinate, which torch's cannot have.

    That one also takes longer than a small model's whole gradient.
    """

    def __init__(self, units: Any, forgetting: float = FORGETTING, ramp: int = RAMP_STEPS) -> None:
        self.units, self._forgetting, self._ramp, self._count = units, forgetting, ramp, 0

    def step(self, point: Tensor, gradient: Tensor, factor: float) -> None:
        """Update `point` in place, at a rate of `factor` units."""
        if not self._count:
            self._first, self._second, self._work = (torch.zeros_like(point) for _ in range(3))
        self._count += 1
        # Weights of 1/count at first do the work of bias correction.
        self._first.lerp_(gradient, max(1 - MOMENTUM, 1 / self._count))
        weight = max(self._forgetting, 1 / self._count)
        self._second.mul_(1 - weight).addcmul_(gradient, gradient, value=weight)
        root = torch.add(self._second, 1e-30, out=self._work).sqrt_()
        rate = factor * min(1.0, self._count / self._ramp)
        point.sub_(torch.div(self._first, root, out=root).mul_(self.units), alpha=rate)


def annealed(
    objective: Objective, points: Tensor, rates: Tensor, steps: int, advance: Callable[[], object]
) -> Tensor:
    """Where `points` end after Adam's `rates` have fallen linearly to zero."""
    points, adam = points.clone(), Adam(rates)
    for step in range(steps):
        adam.step(points, objective.gradients(points), 1 - step / steps)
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

    @classmethod
    def of(cls, point: Tensor, layout: FlatLayout, names: Collection[str] = ()) -> "Sizes":
        """For the tensors in `layout`, or those of them in `names`. The rest never moves."""
        sizes = cls(point.clone(), torch.zeros_like(point), torch.zeros_like(point))
        means, spreads, units = map(layout.unflatten, sizes)
        moved = [name for name in names or means if means[name].numel()]
        found = {name: torch.std_mean(means[name], correction=0) for name in moved}
        usual = torch.stack([spread for spread, _ in found.values()]).median()
        for name, (spread, mean) in found.items():
            means[name].fill_(mean)
            spreads[name].fill_(spread)
            # A bias may have one entry, or be near zero, and must still follow the other weights.
            units[name].fill_(max(spread, mean.abs() / 10, usual * (means[name].dim() < 2)))
        return sizes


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
        self, objective: Objective, centre: Tensor, sizes: Sizes, budget: float, count: int | None
    ) -> None:
        self.objective, self.centre, self.sizes = objective, centre, sizes
        work = objective.operations(centre) / OVERHEAD_OPERATIONS
        # Running side by side doubles the overhead, and multiplies the work.
        together = budget * (1 + work) / (2 + SIDE_BY_SIDE * work)
        is_small = together > budget / IN_TURN
        self.width = SIDE_BY_SIDE if is_small else 1
        self.steps = max(1, round(together if is_small else budget / IN_TURN))
        self.count = (SIDE_BY_SIDE if is_small else IN_TURN) if count is None else count
        self.rate, most = (BOLD_RATE, BOLD_KICK) if is_small else (RATE, KICK)
        self.kick = min(most, (self.steps / max(STEPS_PER_KICK, len(centre) ** 0.5)) ** 0.5)

    @property
    def total_steps(self) -> int:
        return self.steps * -(-self.count // self.width)

    def run(self, generator: torch.Generator, advance: Callable[[], object]) -> Iterator[Restart]:
        """Each restart that recovers, as soon as it ends."""
        objective, done, kept = self.objective, 0, 0
        best, worst = (float(objective.losses(p[None])) for p in (self.centre, self.sizes.means))
        # If none recovers, as many are tried again, since the kick has fallen by then.
        while done < self.count or (not kept and done < 2 * self.count):
            # Side by side there is no learning from the last kick, so they span a range.
            number = min(self.width, self.count - done % self.count)
            kicks = [self.kick * KICK_RANGE ** (-n / number) for n in range(number)]
            objective.statistics()
            points = self._trained(self.centre.new_tensor(kicks)[:, None], generator, advance)
            buffers, losses = objective.statistics(), objective.losses(points).tolist()
            shares = [1 - (loss - best) / max(abs(worst - best), 1e-30) for loss in losses]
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

    def _trained(
        self, kicks: Tensor, generator: torch.Generator, advance: Callable[[], object]
    ) -> Tensor:
        sizes, mild = self.sizes, kicks.clamp_max(1)
        noise = noise_like(self.centre, len(kicks), len(self.centre), generator=generator)
        # Up to a kick of one, the weights shrink so that their variance stays as it was.
        kept = (1 - 0.75 * mild.square()).sqrt() * (self.centre - sizes.means)
        starts = sizes.means + kept + 0.75**0.5 * kicks * sizes.spreads * noise
        rates = self.rate * mild.square() * sizes.units
        return annealed(self.objective, starts, rates, self.steps, advance)
