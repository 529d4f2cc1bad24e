"""Noise and seeds from a generator on any device, and borrowing the global random streams."""

import math
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Generator, Tensor

_BLOCK = 1 << 20


def device_of(generator: Generator | None) -> torch.device:
    return torch.device("cpu") if generator is None else generator.device


def draw_seed(generator: Generator | None = None) -> int:
    """A seed from `generator`, or else from the stream of `pyro.set_rng_seed`."""
    return int(torch.randint(2**62, (), generator=generator, device=device_of(generator)))


def spawn_generator(
    parent: Generator | None = None, device: torch.device | str = "cpu"
) -> Generator:
    return torch.Generator(device).manual_seed(draw_seed(parent))


def uniform(generator: Generator | None) -> float:
    return float(torch.rand((), generator=generator, device=device_of(generator)))


def deal(count: int, shares: Sequence[float], generator: Generator | None) -> list[int]:
    """Divide `count` in proportion to `shares`, rounding at random so that none is favoured."""
    if len(set(shares)) == 1 and count % len(shares) == 0:
        return [count // len(shares)] * len(shares)
    totals, offset = list(accumulate(shares, initial=0.0)), uniform(generator)
    edges = [math.floor(count * (total / totals[-1]) + offset) for total in totals]
    return [end - start for start, end in pairwise(edges)]


def standard_normal_(out: Tensor, generator: Generator | None) -> Tensor:
    """Fill `out` with noise from `generator`, which may live on another device."""
    if generator is not None and generator.device.type != out.device.type:
        beside = torch.empty_like(out, device=generator.device)
        return out.copy_(standard_normal_(beside, generator))
    is_large = out.is_cpu and out.numel() >= 2 * _BLOCK and out.is_contiguous()
    if not is_large or torch.jit.is_tracing():
        return out.normal_(generator=generator)
    # One of torch's generators uses one thread, so each block gets its own. The blocks are fixed,
    # which keeps seeded draws the same for any number of threads.
    first_seed, is_inference = draw_seed(generator), torch.is_inference_mode_enabled()

    def fill(seed: int, block: Tensor) -> None:
        with torch.inference_mode(is_inference):
            block.normal_(generator=torch.Generator("cpu").manual_seed(first_seed + seed))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(fill, range(out.numel()), out.view(-1).split(_BLOCK)))
    return out


def noise_like(like: Tensor, *shape: int, generator: Generator | None) -> Tensor:
    """New noise of this shape, with the dtype and device of `like`."""
    return standard_normal_(like.new_empty(shape), generator)


def forked_rng(device: torch.device) -> AbstractContextManager:
    """Leave torch's random streams, on the CPU and on `device`, where they were."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Run the block with torch, NumPy and Python seeded. None leaves them alone."""
    if seed is None:
        yield
        return
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with forked_rng(device):
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
