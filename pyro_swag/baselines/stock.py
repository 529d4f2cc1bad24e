"""Training any other autoguide, with Pyro's own `SVI`."""

import math
from typing import Any

import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO, TraceEnum_ELBO
from pyro.optim import ClippedAdam
from torch import Tensor

from ..core.errors import DivergenceError
from ..core.validation import unvalidated
from ..fitting.monitor import Monitor
from ..models.calls import Call
from ..models.contexts import seeded
from ..models.log_joint import Bind
from ..models.target import Target
from .convergence import converge

#: The same for guides that only Pyro's own `SVI` can train, whose rate is in the latents' units.
STOCK_RATE, STOCK_CYCLES = 0.02, (500, 1000, 2000, 4000)
#: Their rate falls to this share in each cycle, and their ELBO is measured on this many draws.
STOCK_FINAL_SHARE, STOCK_CHECK_DRAWS = 0.01, 64


@unvalidated()
def train(
    guide: Any, target: Target, steps: int | None, lr: float | None, monitor: Monitor
) -> bool:
    """Train the guide and the model's own parameters in place. Returns whether they converged."""
    log_joint, name, batches = target.log_joint, type(guide).__name__, target.data.stream()
    elbo = TraceEnum_ELBO(1, log_joint.plate_nesting) if log_joint.is_enumerated else Trace_ELBO()
    checked = [next(batches) for _ in range(STOCK_CHECK_DRAWS)]
    first_seed = int(torch.randint(2**30, (), device="cpu"))

    def model(call: Call) -> None:
        # The guide's entropy is not scaled, so the model's density must not be.
        with poutine.scale(scale=1 / log_joint.overall_scale), Bind({}, call, strict=False):
            log_joint.model(*call.args, **call.kwargs)

    def bound_guide(call: Call) -> None:
        # An `AutoMessenger` runs the whole model, observed sites included.
        with poutine.block(hide_types=["observe"]):
            guide(*call.args, **call.kwargs)

    def run(_: None, count: int) -> None:
        options = {
            "lr": lr or STOCK_RATE,
            "lrd": STOCK_FINAL_SHARE ** (1 / count),
            "betas": (0.9, 0.99),
            "clip_norm": 1e15,
        }
        svi = SVI(model, bound_guide, ClippedAdam(options), elbo)
        monitor.begin(name, count)
        for step in range(count):
            if not math.isfinite(svi.step(next(batches))):
                raise DivergenceError(f"SVI diverged at step {step}. Lower the rate, lr.")
            monitor.advance()

    @torch.no_grad()
    def appraise(_: None) -> tuple[Tensor, None]:
        losses = []
        for number, call in enumerate(checked):
            with seeded(first_seed + number, target.start.device):
                losses.append(elbo.loss(model, bound_guide, call))
        return -torch.tensor(losses, dtype=torch.float64, device="cpu"), None

    # With no gradient to go by, only a second cycle can show that the first was enough.
    cycles = STOCK_CYCLES if steps is None else [n for n in (steps - steps // 3, steps // 3) if n]
    size = target.size + target.params_size
    return converge(name, None, size, cycles, run, appraise)[1]
