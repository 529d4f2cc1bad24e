import warnings

import pytest
import torch
from torch.testing import assert_close

from pyro_swag import SWAG, predict
from tests.core.scenarios import needs_cuda, rng
from tests.networks.scenarios import collected, normalised, rows

pytestmark = needs_cuda
X, Y = rows(8, 4), torch.arange(8) % 3


def seeded(swag):
    return predict(swag, (X, Y), num_samples=4, bn_data=X, generator=rng()).log_density


@pytest.mark.parametrize("deviation_device", [None, "cpu"])
def test_the_collector_follows_its_network(deviation_device):
    net = normalised()
    swag = collected(net, deviation_device=deviation_device)
    expected = seeded(swag)
    net.cuda()
    assert_close(seeded(swag), expected.cuda(), atol=1e-4, rtol=0)
    swag.collect()
    assert swag.sample(2).is_cuda
    assert swag.moments.storage.is_cuda == (deviation_device is None)


def test_a_file_moves_between_devices(tmp_path):
    swag = collected(normalised().cuda())
    swag.tune((X, Y), num_samples=2, bn_data=X)
    swag.save(tmp_path / "swag")
    loaded = SWAG(normalised()).load(tmp_path / "swag")
    assert_close(seeded(loaded), seeded(swag).cpu(), atol=1e-4, rtol=0)


def test_more_draws_need_no_more_synchronisation():
    swag, x, y = collected(normalised().cuda()), X.cuda(), Y.cuda()

    def synchronisations(num_samples):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                predict(swag, (x, y), num_samples=num_samples, bn_data=x)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return len(caught)

    synchronisations(1)
    assert synchronisations(20) == synchronisations(2)
