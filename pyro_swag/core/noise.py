"""Standard normal noise, at the speed of all the CPU's threads."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

_BLOCK = 1 << 20


def standard_normal_(out: Tensor, generator: torch.Generator | None) -> Tensor:
    """Fill `out` with noise from `generator`, which may live on another device."""
    if generator is not None and generator.device.type != out.device.type:
        return out.copy_(
            standard_normal_(torch.empty_like(out, device=generator.device), generator)
        )
    is_large = out.is_cpu and out.numel() >= 2 * _BLOCK and out.is_contiguous()
    if not is_large or torch.jit.is_tracing():
        return out.normal_(generator=generator)
    # One of torch's generators uses one thread, so each block gets its own. The blocks are fixed,
    # which keeps seeded draws the same for any number of threads.
    first_seed = int(torch.randint(2**32, (), generator=generator, device="cpu"))
    blocks, is_inference = out.view(-1).split(_BLOCK), torch.is_inference_mode_enabled()

    def fill(number: int) -> None:
        with torch.inference_mode(is_inference):
            blocks[number].normal_(generator=torch.Generator().manual_seed(first_seed + number))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(fill, range(len(blocks))))
    return out


def noise_like(like: Tensor, *shape: int, generator: torch.Generator | None) -> Tensor:
    """New noise of this shape, with the dtype and device of `like`."""
    return standard_normal_(like.new_empty(shape), generator)


def spawn_generator(parent: torch.Generator | None = None) -> torch.Generator:
    """A CPU generator seeded from `parent`, or else from the stream of `pyro.set_rng_seed`."""
    seed = torch.randint(2**62, (), generator=parent, device="cpu")
    return torch.Generator("cpu").manual_seed(int(seed))
