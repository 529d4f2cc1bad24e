"""NumPyro's NUTS, the peer in the statistical benchmarks. It needs the `benchmarks` extra."""

import time

import numpy as np
import torch

CHAINS, WARM_UP, DRAWS = 4, 1000, 1000


def start():
    """Start JAX with a device for each chain, so that the model is compiled once for all four.

    That takes far less CPU time than NumPyro's sequential or vectorised chains.
    """
    import jax.numpy as jnp
    import numpyro

    numpyro.set_host_device_count(CHAINS)
    jnp.zeros(1).block_until_ready()


def run(model, *args, seed=0):
    """Draws by site as tensors, and the CPU seconds that they took, compilation included."""
    import jax
    from numpyro.infer import MCMC, NUTS

    args = [jax.numpy.asarray(tensor.numpy()) for tensor in args]
    began = time.process_time()
    mcmc = MCMC(
        NUTS(model), num_warmup=WARM_UP, num_samples=DRAWS, num_chains=CHAINS, progress_bar=False
    )
    mcmc.run(jax.random.key(seed), *args)
    draws = {name: torch.tensor(np.asarray(values)) for name, values in mcmc.get_samples().items()}
    return draws, time.process_time() - began
