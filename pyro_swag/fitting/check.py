"""The stage that finds the sites whose error bars are wrong.

Short Markov chains start at draws from the Gaussian, and drift toward the posterior. Each has a
twin that follows the Gaussian itself with the same random numbers (Pinto and Neal, 2001). Where
the Gaussian is right the twins stay together, so few draws settle the matter, however many
latents there are. Where it is wrong, the gap between the two sets of draws is its error.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.gaussian import noise_like
from ..core.linalg import precise
from ..models.target import Target
from .hmc import Chains, Plan, WhitenedLoss, adapted, first_step, transition
from .monitor import Monitor
from .options import FitOptions
from .report import FitReport
from .state import FitState, Info

#: A small model's gradient costs about as much at this many points as at one.
CHAINS = 32
#: After a quarter of its period, a standard normal's trajectory has forgotten its start.
QUARTER_TURN = math.pi / 2
#: What the check promises to notice: a mean that is off by this many standard deviations, or a
#: standard deviation that is off by this factor either way.
WRONG_SHIFT, WRONG_RATIO = 0.35, 4 / 3
#: It warns from this share of those errors (0.23 sd, a ratio of 0.83). That leaves room for its
#: own noise, and for chains that have not yet spread all the way.
ALARM_SHARE = 0.65
#: It passes a guide early once every error is this many standard errors short of being wrong.
SURE_ERRORS = 3.0
#: Transitions before the first look. Each later look comes after twice as many.
FIRST_LOOK = 8
#: The share of the transitions that is dropped, because the chains were still near their start.
CHECK_BURN_IN = 0.25
#: The check's budget, in gradients for each chain. It buys 40 to 200 transitions.
CHECK_GRADIENTS = 400
#: Beyond this many rows each point's gradient is dear, so the chains and the budget are halved.
MANY_ROWS = 20_000
#: Among n elements an error must exceed √(this × ln n) standard errors. Noise alone reaches about
#: √(2 ln n).
MULTIPLICITY = 3.0
#: The most leapfrog steps in one of the check's trajectories.
CHECK_LEAPFROGS = 12
#: The check passes nothing until its trajectories add up to this many quarter turns.
FEWEST_TURNS = 4

_NAMED_SITES = 5


class _Errors(NamedTuple):
    """One site's worst errors. The severities are shares of an error that counts as wrong."""

    shift: float
    ratio: float
    severity: float
    greatest_severity: float
    is_suspect: bool


@torch.no_grad()
def check(
    target: Target,
    state: FitState,
    generator: torch.Generator,
    options: FitOptions,
    monitor: Monitor,
) -> tuple[FitState, Info]:
    """Compare the mean and sd of every visible site with the posterior's. The state is kept."""
    if not options.check or state.gaussian is None or target.data.is_random:
        return state, {"checked": False}
    loss = WhitenedLoss(target, state.params, state.gaussian.loc, state.gaussian.axes)
    thrift = 2 if target.data.num_rows > MANY_ROWS else 1
    starts = noise_like(loss.loc, CHAINS // thrift, target.size, generator=generator)
    chains, twins = Chains.at(starts, loss), Chains.at(starts, _standard_normal)
    budget, step = CHECK_GRADIENTS // thrift, first_step(target.size)
    monitor.begin("Checking", budget)
    path: list[Tensor] = []
    turns, next_look = 0.0, FIRST_LOOK
    while budget > 0:
        most = min(CHECK_LEAPFROGS, budget)
        plan = Plan.draw(starts, step, QUARTER_TURN, most, generator)
        chains, stats = transition(loss, chains, plan)
        twins, _ = transition(_standard_normal, twins, plan)
        path.append(torch.stack([chains.positions, twins.positions]))
        turns += plan.leapfrogs * step * float(stats.acceptance_rate.mean()) / QUARTER_TURN
        step, budget = adapted(step, stats), budget - plan.leapfrogs
        monitor.advance(plan.leapfrogs)
        if len(path) == next_look or not budget:
            errors, next_look = _site_errors(loss, path), 2 * next_look
            suspects = [name for name, e in errors.items() if e.is_suspect]
            has_travelled = turns >= FEWEST_TURNS
            is_sure = all(e.greatest_severity < 1 for e in errors.values())
            if has_travelled and is_sure and not suspects:
                break
    has_passed = has_travelled and all(e.severity < 1 for e in errors.values())
    if not (suspects or has_passed):
        return state, {"checked": False}
    return state, {
        "checked": True,
        "suspect_sites": sorted(suspects, key=lambda name: -errors[name].severity),
        "site_errors": {name: [e.shift, e.ratio] for name, e in errors.items()},
    }


def check_warning(report: FitReport) -> str | None:
    """What to tell the user once `check` has run, or None if the guide passed."""
    if not report.checked:
        return (
            "The guide's error bars could not be checked, because Markov chains could not move on "
            "this model. Either its log density is random, as with dropout, or the posterior is "
            "far from Gaussian. In the second case, call guide.correct() with the same arguments."
        )
    if not report.suspect_sites:
        return None
    named = report.suspect_sites[:_NAMED_SITES]
    findings = "; ".join(_finding(name, *report.site_errors[name]) for name in named)
    if others := len(report.suspect_sites) - len(named):
        findings += f"; and {others} more, in guide.report.suspect_sites"
    message = (
        f"Some of the guide's error bars are wrong: {findings}. These are estimates from short "
        "Markov chains, and the true errors may be larger. Call guide.correct() with the same "
        "arguments for draws from the exact posterior."
    )
    if any(report.site_errors[name][1] > WRONG_RATIO for name in report.suspect_sites):
        message += (
            " Where an error bar is too wide, also check that gradients reach the latent: "
            ".item(), NumPy and comparisons cut them off."
        )
    return message


def _finding(name: str, shift: float, ratio: float) -> str:
    of_width = abs(math.log(ratio)) / math.log(WRONG_RATIO)
    of_mean = shift / WRONG_SHIFT
    least, faults = min(max(of_width, of_mean), ALARM_SHARE), []
    if of_width >= least:
        faults.append(f"about {ratio:.2g} times its true sd")
    if of_mean >= least:
        faults.append(f"a mean about {shift:,.1f} sd off")
    return f"'{name}' has {' and '.join(faults)}"


def _standard_normal(positions: Tensor) -> tuple[Tensor, Tensor]:
    return positions.square().sum(1) / 2, positions


def _site_errors(loss: WhitenedLoss, path: list[Tensor]) -> dict[str, _Errors]:
    visible = loss.target.visible
    positions = torch.stack(path[int(CHECK_BURN_IN * len(path)) :], 2)
    points = loss.colour(positions)[..., : visible.layout.size].to(loss.target.start)
    return {
        name: _errors(precise(values).reshape(*positions.shape[:3], -1))
        for name, values in visible.constrain(points).items()
        if values.numel()
    }


def _errors(values: Tensor) -> _Errors:
    """From values of shape (2, chains, draws, elements): the chains' own, then their twins'."""
    # A value that overflows has no spread to compare, and the largest number stands in for it.
    values = values.nan_to_num(0.0, *(sign * torch.finfo(torch.float32).max for sign in (1, -1)))
    chain_means = values.mean(2)
    means = chain_means.mean(1, keepdim=True)
    chain_variances = (values - means[:, None]).square().mean(2)
    # The floor gives a constant, such as a zero of a triangular matrix, no error.
    variances = chain_variances.mean(1, keepdim=True) + torch.finfo(torch.float32).tiny
    shifts = (chain_means[1] - chain_means[0]) / variances[0].sqrt()
    log_ratio = (variances[1, 0] / variances[0, 0]).log() / 2
    # Each chain's part in the log ratio, to first order. Chains are independent, and draws not.
    parts = (chain_variances[1] / variances[1] - chain_variances[0] / variances[0]) / 2
    bounds = values.new_tensor([[WRONG_SHIFT], [math.log(WRONG_RATIO)]])
    severities = torch.stack([shifts.mean(0), log_ratio]).abs() / bounds
    doubts = torch.stack([shifts.std(0), parts.std(0)]) / math.sqrt(len(shifts)) / bounds
    doubt = doubts.median(1).values
    noise = math.sqrt(MULTIPLICITY * math.log(len(log_ratio))) * doubt
    # A lone element's error may be underestimated, while the worst of many is overestimated.
    alarm = torch.maximum(noise, ALARM_SHARE - doubt + noise / 2)
    return _Errors(
        float(shifts.mean(0).abs().max()),
        float(log_ratio[log_ratio.abs().argmax()].exp()),
        float(severities.max()),
        float((severities + SURE_ERRORS * doubts).max()),
        bool((severities.amax(1) > alarm).any()),
    )
