"""The bijection from a standard normal to a guide's Gaussian, for `NeuTraReparam`."""

from torch import Tensor
from torch.distributions import Transform, constraints

from ..core.gaussian import LowRankGaussian
from ..fitting.roots import LowRankRoot


class ColouringTransform(Transform):
    """u ↦ mean + R u, for a square root R of the covariance that is applied in O(PK)."""

    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, gaussian: LowRankGaussian) -> None:
        super().__init__()
        self.loc = gaussian.loc.detach()
        self.root = LowRankRoot.of(gaussian)

    def _call(self, x: Tensor) -> Tensor:
        return self.loc + self.root.apply(x.to(self.root.scale)).to(self.loc)

    def _inverse(self, y: Tensor) -> Tensor:
        scaled = (y - self.loc).to(self.root.scale) / self.root.scale
        return self.root.stretched(scaled, -1).to(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        log_det = self.root.scale.log().sum() + self.root.stretch.log().sum()
        return log_det.to(x).expand(x.shape[:-1])
