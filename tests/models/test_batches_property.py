"""However the rows are batched, they mean what they mean all at once."""

from contextlib import nullcontext

import pyro
import pyro.distributions as dist
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pyro import poutine

from pyro_swag import to_arviz
from pyro_swag.models import rows as rows_module
from tests.models.potentials import POINTS, assert_close, loader, losses, target_of, weights


def guide(*args, **kwargs):
    pyro.sample("w", dist.Delta(POINTS[0], event_dim=1))


@settings(max_examples=25, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(
    total=st.integers(4, 14),
    size=st.integers(1, 6),
    visits=st.integers(1, 6),
    side=st.integers(1, 6),
    weighted=st.booleans(),
    masking=st.sampled_from(["none", "handler", "distribution"]),
    scaling=st.sampled_from(["none", "plate", "handler", "whole model"]),
    nested=st.booleans(),
    form=st.sampled_from(["DataLoader", "list", "list with shared arguments"]),
    merged_bytes=st.sampled_from([1, 1 << 22]),
)
def test_a_loader_gives_the_potential_and_the_export_of_the_whole_tensors(
    total, size, visits, side, weighted, masking, scaling, nested, form, merged_bytes
):
    pyro.set_rng_seed(total * size)
    x, y, side_y = torch.randn(total), torch.randn(total, visits), torch.randn(side)
    times = torch.arange(float(visits))
    counts = torch.rand(total) + 0.5 if weighted else torch.ones(total)
    seen = torch.rand(total, visits) < (1.0 if masking == "none" else 0.7)
    seen[0, 0] = True

    def scored(x, y, counts, seen, times=times, side_y=side_y):
        w = weights()
        with pyro.plate("side", len(side_y)):
            pyro.sample("s", dist.Normal(w[0], 1.0), obs=side_y)
        mean = pyro.deterministic("mean", w[0] * x[:, None] + w[1] * times)
        likelihood = dist.Normal(mean, 1.0)
        is_inner = masking == "distribution" or not nested
        likelihood = likelihood.mask(seen) if is_inner else likelihood
        declared = total if scaling == "plate" else len(x)
        with (
            pyro.plate("rows", declared, subsample_size=len(x), dim=-2 if nested else -1),
            pyro.plate("visits", len(times), dim=-1) if nested else nullcontext(),
            poutine.scale(scale=total / len(x) if scaling == "handler" else 1.0),
            poutine.scale(scale=counts[:, None] if nested else counts),
            poutine.mask(mask=True if is_inner else seen),
        ):
            pyro.sample("y", likelihood if nested else likelihood.to_event(1), obs=y)

    def model(x, *args):
        with poutine.scale(scale=1 / len(x) if scaling == "whole model" else 1.0):
            scored(x, *args)

    whole = x, y, counts, seen
    batches = loader(*whole, size=size)
    if form != "DataLoader":
        batches = [(*batch, times, side_y)[: 4 if form == "list" else 6] for batch in batches]

    means = POINTS[:, :1, None] * x[:, None] + POINTS[:, 1:, None] * times
    terms = dist.Normal(means, 1.0).log_prob(y) * seen
    expected = -(
        (terms * counts[:, None]).sum((1, 2))
        + dist.Normal(POINTS[:, :1], 1.0).log_prob(side_y).sum(1)
        + dist.Normal(0.0, 2.0).log_prob(POINTS).sum(1)
    ).double()
    before, rows_module.MERGED_BYTES = rows_module.MERGED_BYTES, merged_bytes
    try:
        assert_close(losses(target_of(model, *whole)), expected)
        assert_close(losses(target_of(model, batches)), expected)
        exports = [
            to_arviz(guide, *args, model=model, num_samples=2) for args in (whole, [batches])
        ]
    finally:
        rows_module.MERGED_BYTES = before
    for group in ("posterior", "posterior_predictive", "log_likelihood", "observed_data"):
        ours, theirs = (export[group] for export in exports)
        assert set(ours.data_vars) == set(theirs.data_vars)
        for name, values in ours.data_vars.items():
            assert (values.dims, values.shape) == (theirs[name].dims, theirs[name].shape)
            if group != "posterior_predictive":
                assert_close(theirs[name].values, values.values)
    pointwise, counted = (terms[0], seen) if nested else (terms[0].sum(1), seen.any(1))
    assert_close(exports[1]["log_likelihood"]["y"].values[0, 0].ravel(), pointwise[counted].numpy())
