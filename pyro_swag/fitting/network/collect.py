"""Running the chosen window again on all the rows, so that the held-out ones are not lost."""

from dataclasses import replace

import torch

from ...models.target import Target
from ..monitor import Monitor
from ..options import FitOptions
from ..state import FitState, Info
from .descent import Descent
from .plan import Plan


def collect(
    target: Target,
    state: FitState,
    generator: torch.Generator,
    options: FitOptions,
    monitor: Monitor,
) -> tuple[FitState, Info]:
    """The same start, rate and length give the same spread, so the chosen width still fits."""
    plan: Plan = state.plan
    trial_steps = plan.windows[-1].stop
    if plan.repeats:
        best, done = state.memo["best"], state.step - trial_steps
        window = plan.windows[best["window"]]
        if not done:
            state = replace(state, point=best["point"], params=best["params"])
        monitor.begin("collecting", window.length)
        monitor.advance(done)
        state = Descent(plan.whole, plan, generator, options, monitor).run(state, window, done)
    epochs = max(1, round(state.step / plan.whole.data.num_batches))
    return state, {"converged": True, "epochs": epochs}
