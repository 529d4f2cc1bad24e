"""The search for the posterior's modes, by many trajectories of SGD side by side.

A small model's gradient costs little more at dozens of points than at one. Each trajectory carries
a width for every latent, and descends the loss averaged over that width. So it heads for mass and
not for density, and does not sink into a funnel's neck, which has much density and no mass.
Leaps from the best end then look for modes whose basins are too narrow for any start to lie in.
"""

import math
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.distributions import biject_to, constraints

from ..core.gaussian import LowRankGaussian
from ..core.linalg import precise
from ..core.memory import check_memory
from ..core.randomness import draw_seed, noise_like, seeded
from ..models.calls import Call
from ..models.target import Target
from ..networks.optimisers import BRISK, Adam
from .curvature import Loss, equilibrate, joint_loss, minimise
from .monitor import Monitor

TRAJECTORIES, STEPS, RATE = 32, 150, 0.1
#: Beyond four times this many rows, the trajectories share minibatches of this size.
BATCH_ROWS = 512
#: Where the trajectories times the rows and latents of a step would exceed this, they are fewer.
STEP_WORK = 1 << 17
#: The most rounds of leaps, the generations in a round, and the points that each one keeps.
LEAP_ROUNDS, GENERATIONS, KEPT_LEAPS = 3, 12, 6


class Ends(NamedTuple):
    """Where trajectories stand, in float64. A row holds the latents and then the parameters.

    `elbos` are those of the diagonal Gaussians of these `widths`, up to a constant.
    """

    rows: Tensor
    widths: Tensor
    elbos: Tensor

    def only(self, index: Tensor | slice) -> "Ends":
        return Ends(*(part[index] for part in self))

    def joined(self, other: "Ends") -> "Ends":
        return Ends(*(torch.cat(parts) for parts in zip(self, other, strict=True)))

    def gaussian(self, number: int) -> tuple[LowRankGaussian, Tensor]:
        """One trajectory's Gaussian, and its parameters."""
        row, width = self.rows[number], self.widths[number]
        return LowRankGaussian.diagonal(row[: len(width)], width), row[len(width) :]


def search(
    target: Target,
    generator: Generator,
    monitor: Monitor,
    count: int | None = None,
    steps: int | None = None,
    width: float = 0.1,
) -> tuple[Ends, int]:
    """One end for each mode that may hold mass, the best first, and the number of relabellings.

    With a `width` of zero, the trajectories follow the density itself.
    """
    data = target.data
    data = data.in_batches(BATCH_ROWS) if data.num_rows > 4 * BATCH_ROWS else data
    work = data.num_rows // data.num_batches + target.size + target.params_size
    batched, batch = target.on(data), next(data.stream(generator))
    spreads, loss = _prior_spreads(batched, batch, generator), joint_loss(target, batch)
    target.value(target.start[None], target.params, batch)  # Shows if the model can be traced.
    is_chosen, most = count is not None, TRAJECTORIES // 4 if target.fallback else TRAJECTORIES
    count = count or min(max(STEP_WORK // work, 4), most)
    what, cure = f"Running {count:,} trajectories", "Ask for fewer restarts or members."
    check_memory(512 * count * work, target.start.device, what, cure)
    steps = STEPS if steps is None else steps
    descend = partial(_descend, batched, spreads, steps, width, generator, monitor)
    ends = _distinct(loss, descend(count))
    # By Boender and Rinnooy Kan's (1987) rule, so many modes among so few starts suggest more.
    if not is_chosen and (found := len(ends.rows)) > 1 and count < (2 * found + 3) * found + 2:
        ends = _distinct(loss, ends.joined(descend(4 * count)))
    ends, relabellings = _survivors(target, ends, generator, monitor, width > 0)
    for _ in range(LEAP_ROUNDS if count > 1 else 0):
        more = _distinct(loss, ends.joined(_leaps(target, batch, ends, spreads, count, generator)))
        if len(more.rows) <= len(ends.rows):
            break
        ends, relabelled = _survivors(target, more, generator, monitor, width > 0)
        relabellings += relabelled
    return ends, relabellings


def _descend(
    target: Target,
    spreads: Tensor,
    steps: int,
    width: float,
    generator: Generator,
    monitor: Monitor,
    count: int,
) -> Ends:
    """Adam on the ELBO of each trajectory. All share their noise, and so compare fairly."""
    size, batches = target.size, target.data.stream(generator)
    origin = precise(torch.cat([target.start, target.params]))
    # Half of the trajectories start near, and the rest further and further out, to span the prior.
    near, far = spreads.clamp_max(1) / 2, 1.5 * spreads
    shares = (torch.arange(count, device=origin.device) + 1) // 2 / max(count // 2, 1)
    reach = near * (far / near) ** (2 * shares - 1).clamp_min(0)[:, None]
    # The first trajectory takes the start itself, and the others mirror each other in pairs.
    noise = noise_like(origin, count // 2, size, generator=generator)
    offsets = torch.cat([origin.new_zeros(1, size), torch.stack([noise, -noise], 1).flatten(0, 1)])
    rows = origin.repeat(count, 1)
    rows[:, :size] += reach * offsets[:count]
    units = torch.nn.functional.pad(reach, (0, target.params_size)).clamp_min(1)
    log_widths = torch.full_like(reach, math.log(width or 0.1))
    of_rows, of_widths = Adam(RATE * units, *BRISK), Adam(2 * RATE, *BRISK)
    elbos, previous = rows.new_zeros(count), origin
    monitor.begin("searching", steps)
    for step in range(steps):
        monitor.advance()
        offset = log_widths.exp() * noise_like(rows, size, generator=generator) * (width > 0)
        losses, mean, slopes = _paired(joint_loss(target, next(batches)), rows, offset)
        is_sound = (losses + mean.square().sum(1)).isfinite()[:, None]
        if step >= 0.8 * steps:
            elbos += log_widths.sum(1) * (width > 0) - losses
        # A trajectory that meets a failure of the model goes halfway back, and narrows.
        previous = rows.where(is_sound, previous)
        rows = rows.where(is_sound, (rows + previous) / 2)
        factor = (1 + math.cos(math.pi * step / steps)) / 2
        # Only the direction counts, since a recurrence can make the gradient's size explode.
        direction = torch.nn.functional.normalize(mean * units).where(is_sound, 0.0)
        of_rows.step(rows, direction, factor)
        if width:
            excess = (slopes[:, :size] * offset - 1).clamp(-20, 20).where(is_sound, 20.0)
            of_widths.step(log_widths, excess, factor)
    return Ends(rows, log_widths.exp(), elbos / max(steps - math.ceil(0.8 * steps), 1))


def _paired(loss: Loss, rows: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean loss and gradient at each row plus and minus its offset, and half their gap."""
    offsets = torch.nn.functional.pad(offsets, (0, rows.shape[1] - offsets.shape[1]))
    losses, gradients = loss(torch.cat([rows + offsets, rows - offsets]))
    plus, minus = gradients.chunk(2)
    return losses.view(2, -1).mean(0), (plus + minus) / 2, (plus - minus) / 2


def _prior_spreads(target: Target, call: Call, generator: Generator) -> Tensor:
    """About a prior sd for each latent, given the others' starting values."""
    spreads = []
    with seeded(draw_seed(generator), target.start.device):
        nodes = target.trace(target.start, target.params, call).nodes
        for name, site in target.latents.sites.items():
            spread = target.start.new_ones(site.unconstrained_shape.numel())
            with suppress(NotImplementedError):  # An improper prior gives no draws.
                values = nodes[name]["fn"].sample((33,))
                draws = biject_to(site.support).inv(values)
                low, high = draws.reshape(33, -1).sort(0).values[[8, 24]].to(spread)
                # On a log scale, a few units span all that a likelihood can bear.
                most = 30 if torch.equal(draws, values) else 2
                spread = ((high - low) / 1.35).nan_to_num(1.0).clamp(1e-6, most)
            spreads.append(spread)
    return precise(torch.cat(spreads))


def _leaps(
    target: Target, batch: Call, ends: Ends, spreads: Tensor, count: int, generator: Generator
) -> Ends:
    """The highest points that come from the best end by drawing a few latents anew, and so on.

    The other latents have sensible values already, so even a sharp peak in a frequency shows.
    """
    (gaussian, params), sizes = ends.gaussian(0), target.latents.layout.sizes
    chances = torch.cat([spreads.new_full((n,), 2 / (len(sizes) * n + 2)) for n in sizes])
    # Draws, since an amplitude whose mean is zero would hide what it multiplies.
    kept = gaussian.draw(KEPT_LEAPS, generator)
    for _ in range(GENERATIONS):
        dice, noise = noise_like(kept, 2, 2 * count, *kept.shape, generator=generator)
        anew = precise(target.start) + 1.2 * spreads * noise
        leapt = anew.where(torch.special.ndtr(dice) < chances, kept)
        points = torch.cat([kept, leapt.flatten(0, 1)])
        kept = points[target.value(points, params, batch).argsort()[:KEPT_LEAPS]]
    rows = torch.cat([kept, params.expand(KEPT_LEAPS, -1)], 1)
    widths = (ends.widths[0].clamp_max(RATE) / 10).expand_as(kept)
    # They rank last, so that only those in a new mode are kept.
    return Ends(rows, widths, (ends.elbos[-1] - 1).expand(KEPT_LEAPS))


#: Two points lie in different modes if the loss between them rises this many nats above both.
BARRIER = 1.0


def are_apart(loss: Loss, rows: Tensor, centre: Tensor) -> Tensor:
    """Whether a barrier lies on the line from each row to `centre`."""
    shares = torch.linspace(0, 1, 8, device=rows.device, dtype=rows.dtype)[:, None]
    line = centre + shares * (rows - centre)[:, None]
    losses = loss(line.flatten(0, 1))[0].view(len(rows), -1)
    sides = torch.maximum(losses.cummin(1).values, losses.flip(1).cummin(1).values.flip(1))
    return (losses - sides > BARRIER).any(1)


def _distinct(loss: Loss, ends: Ends) -> Ends:
    """The best end of each mode, in order. Trajectories that have failed are dropped."""
    left, kept = ends.elbos.nan_to_num(-math.inf).argsort(descending=True, stable=True), []
    left = torch.cat([left[:1], left[1:][ends.elbos[left[1:]].isfinite()]])
    while len(left):
        kept.append(left[0])
        rest = left[1:]
        left = rest[are_apart(loss, ends.rows[rest], ends.rows[left[0]])] if len(rest) else rest
    return ends.only(torch.stack(kept))


#: Rounds of L-BFGS that settle which of several ends hold mass, and each one's evaluations.
ROUNDS, ROUND_EVALUATIONS = 4, 20


def _survivors(
    target: Target, ends: Ends, generator: Generator, monitor: Monitor, is_smoothed: bool
) -> tuple[Ends, int]:
    """SGD leaves some ends far short of their modes, so all go on before any is judged."""
    # A diagonal Gaussian understates each mode's mass by a different amount.
    margin, loss = 10 + math.sqrt(target.size), joint_loss(target)
    monitor.begin("comparing modes", ROUNDS)
    for _ in range(ROUNDS):
        ends, gains = _polished(loss, ends, generator, is_smoothed)
        may_catch_up = ends.elbos + ROUNDS * gains > ends.elbos.max() - margin
        if not may_catch_up.any():  # The model fails around every end.
            return ends.only(slice(1)), 0
        ends = _distinct(loss, ends.only(may_catch_up))
        monitor.advance()
        if (gains[may_catch_up] < 0.1).all():
            break
    ends = ends.only(~(ends.elbos < ends.elbos[0] - margin))
    if len(ends.rows) == 1:
        return ends, 0
    gaussians = [ends.gaussian(number)[0] for number in range(len(ends.rows))]
    kept = without_relabellings(target, gaussians, (-loss(ends.rows)[0]).tolist(), generator)
    return ends.only(torch.tensor(kept, device=ends.rows.device)), len(gaussians) - len(kept)


def _polished(
    loss: Loss, ends: Ends, generator: Generator, is_smoothed: bool
) -> tuple[Ends, Tensor]:
    """The ends after a round of L-BFGS on all the data, with new widths, and what each gained."""
    (count, length), size = ends.rows.shape, ends.widths.shape[1]
    scales = torch.nn.functional.pad(ends.widths, (0, length - size), value=RATE)
    signs = noise_like(scales, 9, size, generator=generator).sign() * is_smoothed

    def smoothed(positions: Tensor) -> tuple[Tensor, Tensor]:
        losses, mean, _ = _paired(loss, ends.rows + scales * positions, ends.widths * signs[0])
        return losses, mean * scales

    def as_one(probes: Tensor) -> tuple[Tensor, Tensor]:
        losses, gradients = loss(probes.view(-1, length))
        return losses, gradients.reshape(probes.shape)

    moves, gains = minimise(smoothed, torch.zeros_like(scales), ROUND_EVALUATIONS, 0.01)
    rows = ends.rows + scales * moves
    widths = equilibrate(as_one, rows.flatten(), generator, scales.flatten()).view(count, -1)
    widths = widths[:, :size]
    offsets = (widths * signs[1:, None]).flatten(0, 1)
    losses = _paired(loss, rows.repeat(len(signs) - 1, 1), offsets)[0].view(-1, count).mean(0)
    return Ends(rows, widths, widths.log().sum(1) * is_smoothed - losses), gains


#: Modes that relabel each other have the same height. This many nats allow for its errors.
SAME_HEIGHT = 0.25


def without_relabellings(
    target: Target, gaussians: list[LowRankGaussian], heights: list[float], generator: Generator
) -> list[int]:
    """The numbers of the modes that do not just hold an earlier one's values in another order."""
    if len(gaussians) == 1:
        return [0]
    summaries = [_values(target, gaussian, generator) for gaussian in gaussians]

    def relabels(first: int, second: int) -> bool:
        (ours, our_sds), (theirs, their_sds) = summaries[first], summaries[second]
        have_moved = (ours - theirs).abs() > torch.maximum(our_sds, their_sds)
        (ours, our_order), (theirs, their_order) = ours.sort(), theirs.sort()
        slack = torch.maximum(our_sds[our_order], their_sds[their_order])
        is_level = abs(heights[first] - heights[second]) < SAME_HEIGHT
        return is_level and bool(have_moved.sum() > 1 and ((ours - theirs).abs() <= slack).all())

    kept: list[int] = []
    for number in range(len(gaussians)):
        if not any(relabels(number, earlier) for earlier in kept):
            kept.append(number)
    return kept


def _values(
    target: Target, gaussian: LowRankGaussian, generator: Generator
) -> tuple[Tensor, Tensor]:
    """The latents' own values at the centre, and their sds. A share p counts as 1 − p does."""
    points = torch.cat([gaussian.loc[None], gaussian.draw(32, generator)]).to(target.start)
    columns = []
    for name, values in target.latents.constrain(points).items():
        support = target.latents.sites[name].support
        is_share = getattr(support, "base_constraint", support) is constraints.unit_interval
        columns.append((values.minimum(1 - values) if is_share else values).reshape(33, -1))
    rows = torch.cat(columns, 1)
    return rows[0], rows.std(0)
