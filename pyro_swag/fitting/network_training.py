"""The main trajectory of a Pyro network: its start, early stopping, and its snapshots."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from pyro import poutine
from pyro.optim import PyroLRScheduler
from torch import Generator, Tensor

from ..core.errors import DivergenceError, SWAGError
from ..core.moments import RunningMoments
from ..core.threads import uninterrupted
from ..models.architecture import Architecture
from ..models.calls import Call
from ..models.observations import held_out_terms
from ..models.serving import Serving
from ..models.target import Target
from ..networks.descent import counted_operations
from ..networks.objective import COMPARED_BATCHES
from ..networks.optimisers import Adam, Decaying, Muon
from ..networks.tuning import beats, mean_loss
from .held_out import HeldOut, validation_calls
from .monitor import Monitor
from .options import FitOptions, UserOptimizer

#: The default budget is this many passes over the rows, and at least this many steps.
EPOCHS, LEAST_STEPS = 20, 3000
#: Rows in a minibatch, unless that would leave an epoch with fewer than `LEAST_BATCHES`. SWAG's
#: width comes from the noise between minibatches, so a small data set gets small ones.
BATCH_SIZE, LEAST_BATCHES = 128, 8
#: BatchNorm needs several rows, however few there are in all.
LEAST_BATCH_SIZE = 4
#: The share of the rows that are held out, and the most that are needed. With a thousand, the
#: standard error of a difference in log density is about 0.005.
HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 1000
#: The shares of the budget for training and for collecting. The rest anneals.
TRAINING_SHARE, COLLECTING_SHARE = 0.5, 0.2
#: The rates for the same, as shares of a weight's typical size.
TRAINING_RATE, COLLECTING_RATE = 0.07, 0.035
#: Labels reward ever larger weights, so a classifier's fresh matrices decay to their prior's mean.
#: At the training rate they go this share of the way in an epoch, in one part in `EPOCHS` of the
#: budget, or in these steps, whichever is longest. Decay would blur a regression with low noise.
DECAY, DECAY_STEPS = 0.6, 50
#: How far held-out rows can lower the logarithm of that decay.
MOST_EASING = 4.0
#: Weights that are trained already get rates this much lower.
FINE_TUNING = 0.3
#: The sizes of weights for which the usual learning rates are meant.
USUAL_SIZES = (0.01, 1.0)
#: Twice the default rank, and enough for `diagnose` to test.
NUM_SNAPSHOTS = 40
#: Steps between looks for divergence, and the least training that early stopping may leave.
STEPS_PER_CHECK = 25
#: Steps of Rprop, which grow by half each time and so reach any scale, for a few latents alone.
SOLVING_STEPS = 50


class TargetLoss:
    """The `Objective` of a Pyro model: its loss for each row, at flat latents and parameters.

    Points that run side by side share the first one's parameters.

    Args:
        stages: Targets on the same data, which each train for an equal part of a run.

    Attributes:
        is_anchored: Whether the priors pull a run back to its start (Pearce et al., 2020). At
            their own means they would undo a kick just where the data leave it free.
    """

    is_anchored = False

    def __init__(self, target: Target, generator: Generator, stages: Sequence[Target] = ()) -> None:
        self.target, self._stream = target, target.data.stream(generator)
        self._stages = stages or [target]

    @cached_property
    def compared(self) -> list[Call]:
        return list(islice(self._stream, min(COMPARED_BATCHES, self.target.data.num_batches)))

    def gradients(self, points: Tensor, progress: float) -> Tensor:
        stage, batch = self._stages[int(progress * len(self._stages))], next(self._stream)
        found = self._gradients(stage, points, batch)
        if not self.is_anchored:
            return found
        if not progress:
            self._anchor = self._gradients(self._priors, points, batch)
        return found.sub_(self._anchor)

    def _gradients(self, target: Target, points: Tensor, batch: Call) -> Tensor:
        latents, params = points[:, : target.size], points[0, target.size :]
        if len(points) == 1:
            return target.gradient(latents[0], params, batch)[None] / target.data.num_rows
        return target.value_and_grad(latents, params, batch)[1].to(points) / target.data.num_rows

    @cached_property
    def _priors(self) -> Target:
        return self.target.wrapped(partial(poutine.block, hide_types=["observe"]))

    def losses(self, points: Tensor) -> Tensor:
        latents, params = points[:, : self.target.size], points[0, self.target.size :]
        return torch.stack([self.target.value(latents, params, b) for b in self.compared]).mean(0)

    def statistics(self) -> dict[str, Tensor]:
        return {}

    def operations(self, point: Tensor) -> float:
        target, parts = self.target, (point[: self.target.size], point[self.target.size :])
        if target.fallback:
            return math.inf
        return counted_operations(lambda: target.trace(*parts, self.compared[0]), len(point))

    def solved(self, point: Tensor, units: Tensor) -> Tensor:
        """`point` with the entries that have `units` at their best values on one batch."""
        if not units.any():
            return point
        point, is_free, size = point.clone(), units > 0, self.target.size
        start, steps = point[is_free], torch.zeros_like(units[is_free])
        rprop = torch.optim.Rprop([steps], 0.3, etas=(0.5, 1.5), step_sizes=(1e-6, 1e9))
        for _ in range(SOLVING_STEPS):
            gradient = self.target.gradient(point[:size], point[size:], self.compared[0])
            steps.grad = gradient[is_free].nan_to_num(0, 0, 0).sign()
            rprop.step()
            point[is_free] = start + steps * units[is_free]
        return point


@dataclass(frozen=True)
class Trajectory:
    """Where the main trajectory stands. Its points hold the flat latents, then the parameters.

    Attributes:
        average: Of recent points while training, and then of the snapshots.
        best: The step, point and held-out losses of the best stopping place so far.
        stop: How many steps of training were kept, once it has ended.
        easing: How far the logarithm of the weight decay has been lowered.
    """

    size: int
    seed: int
    point: Tensor
    average: Tensor
    step: int = 0
    best: dict[str, Any] | None = None
    stop: int | None = None
    moments: RunningMoments | None = None
    easing: float = 0.0

    @property
    def params(self) -> Tensor:
        return self.point[self.size :]

    def state(self) -> dict[str, Any]:
        return {**vars(self), "moments": self.moments and self.moments.state()}

    @classmethod
    def from_state(cls, state: dict[str, Any], like: Tensor) -> "Trajectory":
        if "memo" in state:  # Format 2 trained in other stages, so only its weights carry over.
            point = torch.cat([state["point"], state["params"]]).to(like)
            return cls(len(state["point"]), state["memo"].get("seed", 0), point, point)
        moments = state["moments"] and RunningMoments.from_state(state["moments"])
        points = {name: state[name].to(like) for name in ("point", "average")}
        return cls(**{**state, **points, "moments": moments})


class Training:
    """Sets up a network's fit, and runs its main trajectory.

    A prior's own scale stays where it starts. Trained with the weights, it would follow them to
    zero, where their joint density is unbounded.

    Attributes:
        whole: The target on all the rows, in minibatches.
        trial: The same without any rows that were held out of them.
        held_out: Scores those rows, or the user's validation data. None if there are neither.
        budget: The most steps that everything but the restarts may take.
        rates: What the shares of a rate are shares of, for each latent and parameter.
    """

    def __init__(self, target: Target, options: FitOptions, seed: int, monitor: Monitor) -> None:
        self.options, self.monitor, self.size, self.seed = options, monitor, target.size, seed
        self.generator = torch.Generator("cpu").manual_seed(seed)
        small = max(target.data.num_rows // LEAST_BATCHES, LEAST_BATCH_SIZE)
        data = target.data.in_batches(options.batch_size or min(BATCH_SIZE, small))
        self.whole = self.trial = target.on(data)
        self.architecture = found = Architecture.of(self.whole)
        calls = None
        if options.validation is not None:
            calls = validation_calls(target, options.validation)
        elif found.is_trained:  # It may have seen any row that could be held out.
            if options.calibrate:
                _check_cannot_memorise(self.whole)
        elif options.calibrate or options.warmup_steps is None:
            split = data.hold_out(HELD_OUT_SHARE, MOST_HELD_OUT, self.generator)
            self.trial, calls = (target.on(split[0]), split[1]) if split else (self.whole, None)
        self.held_out = None
        if calls:
            serving = self.serving(self.trial, torch.cat([target.start, target.params]))
            self.held_out = HeldOut(self.trial, serving, found, calls, seed)
        default = max(EPOCHS * data.num_batches, LEAST_STEPS)
        if options.warmup_steps is not None and options.every is not None:
            steps = options.warmup_steps + options.every * (options.num_snapshots or NUM_SNAPSHOTS)
            default = round(steps / (TRAINING_SHARE + COLLECTING_SHARE))
        self.budget = options.epochs * data.num_batches if options.epochs else default
        self._free = 1 - found.mask(found.of_priors)
        # A given rate applies to the problem as it would be if the data were standardised.
        self._stretch = found.units / found.units.clamp(*USUAL_SIZES)
        self.rates = self._free * found.units * (FINE_TUNING if found.is_trained else 1.0)
        if options.lr is not None:
            self.rates = self._free * self._stretch * (options.lr / COLLECTING_RATE)
        self._is_watched = self.held_out is not None and options.warmup_steps is None
        is_chosen = found.logits and options.lr is None and options.optim is None
        means = found.layout.unflatten(found.means).items() if is_chosen else ()
        fresh = [name for name, mean in means if mean.dim() > 1 and mean.isfinite().all()]
        # Adam copes better with a table's unscaled columns, and Muon gains nothing in a head.
        ends, shapes = {*fresh[:1], *found.logits}, found.layout.shapes
        self._whitened = [name for name in fresh if len(shapes[name]) > 2 or name not in ends]
        period = max(data.num_batches, self.budget / EPOCHS, DECAY_STEPS)
        self._decay = found.mask(fresh) * (self._is_watched * DECAY / TRAINING_RATE / period)
        self._given: UserOptimizer | None = None

    def stepper(self, rates: Tensor, share: float, easing: float) -> Decaying:
        """A new optimiser for one point of shape (1, P), at this share of `rates`."""
        found, rates = self.architecture, share * rates[None]
        own = Muon(rates, found.layout, self._whitened) if self._whitened else Adam(rates)
        return Decaying(own, found.means.nan_to_num(), share * math.exp(-easing) * self._decay)

    def serving(self, target: Target, point: Tensor) -> Serving | None:
        return Serving.of(target, point[: self.size], point[self.size :], self.generator)

    def held_out_losses(self, point: Tensor) -> Tensor:
        """Under one point, with BatchNorm statistics of its own, which `held_out` then keeps."""
        assert self.held_out is not None
        if self.held_out.serving is not None:
            self.held_out.serving = self.serving(self.trial, point)
        return self.held_out.losses(point[None, : self.size], point[self.size :])(None)

    def start(self) -> Trajectory:
        """Fresh weights lie uniformly within their size, and the outputs fit the targets' level."""
        found, point = self.architecture, torch.cat([self.whole.start, self.whole.params])
        RunningMoments(self.whole.latents.layout, self.options.rank).check_memory(point)
        if not (self.options.keeps_start or found.is_trained):
            uniform = torch.rand(len(point), generator=self.generator, device="cpu").to(point)
            point = point.where(found.means.isnan(), found.means + found.units * (2 * uniform - 1))
            units = found.units * found.mask({*found.offsets, *found.noise})
            point = TargetLoss(self.trial, self.generator).solved(point, units)
        return Trajectory(self.size, self.seed, point, point)

    def train(self, path: Trajectory) -> Trajectory:
        """Train, and go back to an earlier point if held-out rows measurably prefer it."""
        self._own = self.stepper(self.rates, 1.0, path.easing)
        if path.stop is not None:
            return path
        steps, stops = self._training_steps, set[int]()
        if self._is_watched:
            stops = {steps >> n for n in range(64) if steps >> n >= STEPS_PER_CHECK}
        point, average, stop = path.point.clone(), path.average.clone(), steps
        self.monitor.begin("training", steps)
        self.monitor.advance(path.step)
        for step in self._steps(self.trial, point, range(path.step, steps), TRAINING_RATE):
            average.lerp_(point, min(1.0, 5 / step))
            if step % STEPS_PER_CHECK and step not in stops and step < steps:
                continue
            best = path.best
            self.check_finite(point, step)
            if step in stops:
                losses = self.held_out_losses(average)
                path = self._eased(path)
                if best is None or mean_loss(losses) < mean_loss(best["losses"]):
                    best = {"step": step, "point": point.clone(), "losses": losses}
                elif step == steps and beats(best["losses"], losses):
                    point, stop = best["point"].to(point), best["step"]
            path = replace(path, point=point.clone(), average=average.clone(), step=step, best=best)
            self.monitor.keep(path := replace(path, stop=stop if step == steps else None))
        return replace(path, stop=stop, best=None)

    def _eased(self, path: Trajectory) -> Trajectory:
        """Held-out rows that want a cold temperature show that the weights are kept too small."""
        assert self.held_out is not None
        cold = -self.held_out.log_temperature
        easing = min(max(path.easing + MOST_EASING * cold * abs(cold), 0.0), MOST_EASING)
        self._own = self._own._replace(shares=math.exp(-easing) * self._decay)
        return replace(path, easing=easing)

    def collect(self, path: Trajectory, target: Target) -> Trajectory:
        """Take the snapshots, at a constant rate."""
        options, layout = self.options, target.latents.layout
        length = self.length(COLLECTING_SHARE, path)
        usual = NUM_SNAPSHOTS if options.every else max(2, min(NUM_SNAPSHOTS, length))
        count = options.num_snapshots or usual
        every = options.every or max(1, round(length / count))
        steps = range(path.step, self._training_steps + count * every)
        moments = path.moments or RunningMoments(layout, options.rank, sketch=options.sketch)
        self.monitor.begin("collecting", len(steps))
        for step in self._steps(target, point := path.point.clone(), steps, COLLECTING_RATE):
            if (steps.stop - step) % every:
                continue
            self.check_finite(point, step)
            with uninterrupted():
                moments.update([*layout.unflatten(point[: self.size]).values()])
                mean = path.average.lerp(point, 1 / moments.count)
                path = replace(path, point=point.clone(), average=mean, step=step, moments=moments)
                self.monitor.keep(path, is_due=step == steps.stop)
        return path

    def length(self, share: float, path: Trajectory) -> int:
        """The steps in that share of the budget, which early stopping cuts in proportion."""
        return max(1, round(share * self.budget * self.kept_share(path)))

    def kept_share(self, path: Trajectory) -> float:
        return path.stop / self._training_steps if path.stop else 1.0

    @property
    def _training_steps(self) -> int:
        given = self.options.warmup_steps
        return round(TRAINING_SHARE * self.budget) if given is None else given

    def _steps(self, target: Target, point: Tensor, steps: range, rate: float) -> Iterator[int]:
        """Move `point` in place with the optimiser that the options ask for, counting the steps."""
        options, loss = self.options, TargetLoss(target, self.generator)
        if options.lr is not None or options.schedule is not None:
            rate = COLLECTING_RATE
        for step in steps:
            gradient = loss.gradients(point[None], 0)[0]
            factor = options.schedule(step) if options.schedule else 1.0
            if options.optim is None:
                self._own.step(point[None], gradient[None], rate * factor)
            else:
                self._given_step(point, gradient, factor, step)
            self.monitor.advance()
            yield step + 1

    def _given_step(self, point: Tensor, gradient: Tensor, factor: float, step: int) -> None:
        optim, scaled, is_first = self.options.optim, point / self._stretch, self._given is None
        self._given = given = self._given or UserOptimizer(optim, scaled, self.options.lr)
        given.step(scaled, gradient * self._stretch * self._free, factor)
        point.lerp_(scaled * self._stretch, self._free)
        for _ in range(step if is_first and isinstance(optim, PyroLRScheduler) else 0):
            optim.optim_objs[given.parameter].step()  # A resumed fit's scheduler must catch up.

    def check_finite(self, point: Tensor, step: int) -> None:
        """A NaN is passed on from step to step, so one look after several is enough."""
        if math.isfinite(point.sum().item()):
            return
        name = self.architecture.layout.name_at(int(point.abs().nan_to_num(math.inf).argmax()))
        raise DivergenceError(
            f"The fit diverged by step {step}: '{name}' became NaN or infinite. The guide is "
            "unchanged. Check the data for NaN, or lower the learning rate (lr=)."
        )


def _check_cannot_memorise(target: Target) -> None:
    trace = target.trace(target.start, target.params, target.data.example())
    count = len(held_out_terms(trace)) * target.data.num_batches
    if target.size > count:
        raise SWAGError(
            f"This lifted network has {target.size:,} weights for {count:,} observations, so it "
            "can have memorised them, and none of them can judge its width or its stopping point. "
            "Pass validation=(x, y), with rows that it was never trained on."
        )
