import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

from pyro_swag import SWAGError
from pyro_swag.core.gaussian import LowRankGaussian
from pyro_swag.core.mixture import Mixture
from pyro_swag.fitting.chains import Budget, run_chains
from pyro_swag.fitting.monitor import Monitor
from tests.fitting.stages import seeded, target_of


def corrected(model, *args, scale=0.3, monitor=None, **budget):
    """Draws by site, from a Gaussian that knows nothing of the posterior, and the report."""
    target = target_of(model, *args)
    gaussian = LowRankGaussian.diagonal(0 * target.start, torch.full_like(target.start, scale))
    generator = torch.Generator().manual_seed(0)
    modes, budget = Mixture([gaussian]), Budget(**budget)
    chains, report = run_chains(target, modes, generator, budget, monitor or Monitor())
    return target.latents.constrain(chains.draws.flatten(0, 1)), report


def assert_follows(draws, exact):
    assert stats.kstest(draws.numpy(), exact.cdf).statistic < 0.05
    assert draws.std().item() == pytest.approx(exact.std(), rel=0.1)


def conjugate(y, counts):
    precision = pyro.sample("precision", dist.Gamma(2.0, 1.0))
    mean = pyro.sample("mean", dist.Normal(0.0, precision.rsqrt()))
    pyro.sample("y", dist.Normal(mean, precision.rsqrt()).expand([4]).to_event(1), obs=y)
    shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
    pyro.sample("counts", dist.Multinomial(5, shares), obs=counts)


CONJUGATE_DATA = torch.tensor([3.0, 5.0, 4.0, 8.0]), torch.tensor([0.0, 1.0, 4.0])


def test_a_conjugate_model():
    before = torch.get_rng_state()
    target_of(conjugate, *CONJUGATE_DATA)
    after = torch.get_rng_state()
    torch.set_rng_state(before)
    draws, report = corrected(conjugate, *CONJUGATE_DATA)
    rate = 1 + (114 - 20**2 / 5) / 2
    assert_follows(draws["precision"], stats.gamma(4, scale=1 / rate))
    assert_follows(draws["mean"], stats.t(8, 4, (rate / 20) ** 0.5))
    assert_follows(draws["shares"][:, 0], stats.beta(1, 7))
    assert report.converged and report.ess >= 400 and report.warning() is None
    assert torch.equal(torch.get_rng_state(), after)


def test_neals_funnel():
    def funnel():
        v = pyro.sample("v", dist.Normal(0.0, 3.0))
        pyro.sample("x", dist.Normal(0.0, (v / 2).exp()).expand([9]).to_event(1))
        pyro.factor("none", torch.zeros(()))

    draws, report = corrected(funnel)
    assert_follows(draws["v"], stats.norm(0, 3))
    assert_follows(draws["x"][:, 4] / (draws["v"] / 2).exp(), stats.norm())
    assert report.converged and report.non_centred == ["x"]


def test_simulation_based_calibration():
    """Over data sets from the prior, each true value has a uniform rank (Talts et al., 2018)."""
    noise = torch.tensor([0.3, 1.0, 3.0])

    def hierarchies(y=None):
        with pyro.plate("data sets", 150, dim=-2):
            mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
            tau = pyro.sample("tau", dist.LogNormal(-0.5, 0.5))
            with pyro.plate("groups", 3):
                theta = pyro.sample("theta", dist.Normal(mu, tau))
                y = pyro.sample("y", dist.Normal(theta, noise), obs=y)
        return {"mu": mu, "tau": tau, "theta": theta}, y

    truth, y = hierarchies()
    draws, report = corrected(hierarchies, y, num_chains=8, max_gradients=2500)
    assert report.warmed_up and report.r_hat < 1.2
    for name, value in truth.items():
        ranks = (draws[name] < value).float().mean(0)
        for column in ranks.T:
            assert stats.kstest(column, "uniform").pvalue > 0.005
            assert stats.kstest((2 * column - 1).abs(), "uniform").pvalue > 0.005


def test_chains_in_two_modes_have_not_converged():
    def two_modes():
        x = pyro.sample("x", dist.Normal(0.0, 3.0))
        pyro.sample("y", dist.Normal(x.square(), 0.01), obs=torch.tensor(1.0))

    _, report = corrected(two_modes, max_gradients=1000)
    assert not report.converged and report.gradients == 1000
    assert "not converged after 1,000 gradients" in report.warning()


def test_chains_hop_between_modes_that_they_seldom_walk_between():
    y = torch.tensor([-6.0, -5.5, 4.0, 5.0])

    def model():
        centre = pyro.sample("centre", dist.Normal(0.0, 5.0))
        pyro.sample("y", dist.Cauchy(centre, 0.5).expand([4]).to_event(1), obs=y)

    grid = torch.linspace(-30, 30, 6001)
    masses = (dist.Cauchy(grid[:, None], 0.5).log_prob(y).sum(1) - grid**2 / 50).softmax(0)
    # The Gaussians' weights and widths are wrong on purpose.
    parts = [
        LowRankGaussian.diagonal(torch.tensor([m]), torch.tensor([s]))
        for m, s in ((-5.7, 0.4), (4.5, 1))
    ]
    chains, report = run_chains(target_of(model), Mixture(parts), seeded(), Budget(), Monitor())
    assert report.converged and len(chains.weights) == 1
    share = (chains.draws > 0).float().mean().item()
    assert share == pytest.approx(masses[grid > 0].sum().item(), abs=0.05)


def test_a_point_where_the_model_fails_is_rejected():
    def model():
        rho = pyro.sample("rho", dist.Normal(0.0, 0.4))
        pyro.factor("positive", torch.where(rho.abs() < 1, 0.0, torch.nan))

    draws, report = corrected(model, scale=1.0)
    assert_follows(draws["rho"], stats.truncnorm(-2.5, 2.5, scale=0.4))
    assert report.divergences > 0 and report.gradients < 6000  # A fifth of the budget.


def test_frequent_divergences_are_not_convergence():
    def cliff():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("edge", torch.where(x > -1, 0.0, -1e6))

    _, report = corrected(cliff)
    assert report.ess > 400 and not report.converged and "diverged" in report.warning()


def test_a_guide_where_the_model_never_runs_is_refused():
    def model():
        x = pyro.sample("x", dist.Normal(5.0, 0.1))
        pyro.factor("far", (x - 4).log())

    with pytest.raises(SWAGError, match="no chain can start"):
        corrected(model)


@pytest.mark.parametrize("transitions, warmed_up", [(2, False), (36, False), (115, True)])
def test_ctrl_c_keeps_the_draws(transitions, warmed_up):
    class Impatient(Monitor):
        left = transitions

        def advance(self, count=1):
            self.left -= count
            if not self.left:
                raise KeyboardInterrupt

    draws, report = corrected(conjugate, *CONJUGATE_DATA, monitor=Impatient())
    assert report.interrupted and report.warmed_up == warmed_up and not report.converged
    assert len(draws["mean"]) == 32 * {2: 2, 36: 1, 115: 30}[transitions]
    assert "Interrupted" in report.warning()
    if transitions > 2:
        assert draws["mean"].mean().item() == pytest.approx(4, abs=0.7)


def test_a_funnel_in_the_likelihood_is_followed_into_its_tail():
    y = torch.tensor([0.4, -1.3, 0.9, 1.6, -0.2, -0.7])

    def model():
        noise = pyro.sample("noise", dist.Exponential(1.0))
        with pyro.plate("rows", 6):
            pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(0.0, 1.0)), noise), obs=y)

    grid = torch.linspace(1e-4, 6, 20_000)
    density = dist.Normal(0.0, (1 + grid**2).sqrt()[:, None]).log_prob(y).sum(1) - grid
    low = grid[density.softmax(0).cumsum(0) > 0.05][0]
    draws, report = corrected(model, ess=800)
    assert report.converged and report.gradients < 5000
    assert (draws["noise"] < low).float().mean().item() == pytest.approx(0.05, abs=0.022)
