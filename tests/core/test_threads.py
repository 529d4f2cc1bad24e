import threading
from concurrent.futures import ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_swag import AutoSWAG, FastPredictive
from pyro_swag.core.validation import unvalidated
from tests.scenarios import QUICK, conjugate, fitted, regression


def switches():
    return {name: value for name, value in pyro.settings.get().items() if "validate" in name}


def is_checked():
    try:
        dist.Normal(0.0, -1.0)
    except ValueError:
        return True
    return False


def test_overlapping_blocks_affect_only_their_own_threads_and_leave_no_trace():
    before, made_before = switches(), dist.Exponential(1.0).expand([1])
    entered, may_leave = threading.Event(), threading.Event()

    def other():
        with unvalidated():
            entered.set()
            may_leave.wait()
            return is_checked()

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(other)
        entered.wait()
        try:
            assert is_checked() and dist.is_validation_enabled()
            with pytest.raises(ValueError, match="support"):
                made_before.log_prob(-torch.ones(1))
            with unvalidated():  # The thread that came first leaves first.
                may_leave.set()
                assert not result.result() and not is_checked()
                assert made_before.log_prob(-torch.ones(1)) == 1
        finally:
            may_leave.set()
    assert all(value is before[name] for name, value in switches().items()) and is_checked()


def test_threads_predict_and_fit_side_by_side():
    data, guide, before = conjugate(), fitted(), switches()

    def predict(row):
        predictive = FastPredictive(regression, guide=guide, num_samples=400)
        return [predictive(data.x[row : row + 1])["mean"].mean().item() for _ in range(5)]

    with ThreadPoolExecutor(4) as pool:
        fits = [pool.submit(AutoSWAG(regression, **QUICK).fit, data.x, data.y) for _ in range(2)]
        predictions = list(pool.map(predict, range(4)))
    for fit in fits:
        data.check(fit.result().get_posterior())
    for row, means in enumerate(predictions):
        assert means == pytest.approx([data.predictive(data.x).mean[row].item()] * 5, abs=0.04)
    assert all(value is before[name] for name, value in switches().items())
