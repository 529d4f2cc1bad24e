"""Which sites to scale up, in a model that scores each batch as if it were all the data."""

from typing import Any

import torch

from ..core.errors import ModelError
from .sites import Message, is_derived, is_enumerated, sample_sites

_CURE = "Put the likelihood in pyro.plate('data', N, subsample_size=len(batch))."


def row_sites(trace: Any, other: Any, rows: int) -> list[str]:
    """The sites with one term a row, given traces of two batches, the first of `rows` rows."""
    sites = [site for site in sample_sites(trace) if not is_derived(site)]
    latents = [site for site in sites if not site["is_observed"] and not is_enumerated(site)]
    terms = [site for site in sites if site["is_observed"] or is_enumerated(site)]
    per_row = [site for site in terms if rows in torch.as_tensor(site["value"]).shape]
    names = [site["name"] for site in per_row]
    if not names:
        raise ModelError(
            "The model scores each batch as if it were all the data, and none of its sites has "
            f"one entry a row to scale. {_CURE}"
        )
    for site in terms:
        name = site["name"]
        if name not in names and site["is_observed"] and _differs(site, other.nodes.get(name)):
            raise ModelError(
                f"'{name}' depends on the batch but does not have one entry a row, so its share "
                f"of all the data is unknown. {_CURE}"
            )
    plates = {f.name for site in per_row for f in site["cond_indep_stack"] if f.size == rows}
    for site in latents:
        if any(frame.name in plates for frame in site["cond_indep_stack"]):
            raise ModelError(
                f"'{site['name']}' is a local latent, one for each row of a batch, so all batches "
                "would share it. Pass all the rows at once, or sample it in a plate of its own "
                "and index it with row numbers from the loader."
            )
    return names


@torch.no_grad()
def _differs(site: Message, other: Message | None) -> bool:
    if other is None:
        return True
    first, second = (each["fn"].log_prob(each["value"]).sum() for each in (site, other))
    return not torch.allclose(first, second, equal_nan=True)
