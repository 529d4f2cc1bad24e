"""The warm-up as the baselines still call it."""

from typing import Any

from ..core.noise import spawn_generator
from ..models.sites import init_to_known
from ..models.target import Target
from .monitor import Monitor
from .recipes import to_mode


class Trajectory:
    def __init__(self, potential: Any, options: Any) -> None:
        self.potential, self.options = potential, options

    def warm_up(self, bar: Any) -> None:
        potential, arguments = self.potential, self.potential.data.arguments
        init = init_to_known(potential.latents.constrain(potential.start), lambda site: None)
        target = Target.of(potential.log_joint.model, init, arguments._args, arguments._kwargs)
        self.progress = to_mode(target, self.options, spawn_generator(), Monitor(bar))
        potential.set_params(self.progress.params)
