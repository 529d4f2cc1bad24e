"""The NUTS of NumPyro and of nutpie, as peers. They need the `benchmarks` extra."""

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
    numpyro.enable_validation(False)  # A recurrence can overflow at a random start.
    jnp.zeros(1).block_until_ready()


def run_numpyro(model, *args, seed=0):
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


def run_nutpie(model, seed=0):
    """As `run_numpyro`, with nutpie's own warm-up, on the gradient that JAX compiles."""
    import jax
    import nutpie
    from jax.flatten_util import ravel_pytree
    from numpyro.infer.util import initialize_model
    from nutpie.compiled_pyfunc import from_pyfunc

    began = time.process_time()
    found = initialize_model(jax.random.key(seed), model)
    start, unravel = ravel_pytree(found.param_info.z)
    compiled = jax.jit(jax.value_and_grad(lambda flat: -found.potential_fn(unravel(flat))))

    def log_density(flat):
        value, gradient = compiled(flat.astype(np.float32))
        return float(value), np.asarray(gradient, np.float64)

    sampler = from_pyfunc(
        len(start),
        lambda: log_density,
        lambda *seeds: lambda flat: {"flat": flat.copy()},
        [np.dtype(np.float64)],
        [start.shape],
        ["flat"],
    )
    trace = nutpie.sample(
        sampler, draws=DRAWS, chains=CHAINS, cores=1, seed=seed, progress_bar=False
    )
    flat = np.asarray(trace.posterior["flat"], np.float32).reshape(-1, len(start))
    seconds = time.process_time() - began
    values = jax.vmap(lambda row: found.postprocess_fn(unravel(row)))(flat)
    return {name: torch.tensor(np.asarray(each)) for name, each in values.items()}, seconds
