"""Whether a model, on given arguments, still has the latents that a guide was fitted to."""

from collections.abc import Callable

import torch

from ..core.errors import ModelError, StateError
from ..models.calls import Call
from ..models.sites import Latents, Model, init_to_known, sample_sites, trace_model

_NEW_GROUPS = (
    "To predict for new groups, keep the fitted site at its fitted size, sample the new groups in "
    "a second site from the same prior, and join the two with torch.cat. The guide leaves that "
    "second site to its prior, given the fitted hyperparameters."
)


@torch.no_grad()
def check_shapes(model: Model, init: Callable, latents: Latents, call: Call) -> None:
    """Refuse arguments under which a fitted site has another shape, as when a plate has grown."""
    known = init_to_known({name: site.value for name, site in latents.sites.items()}, init)
    try:
        trace = trace_model(model, known, call.args, call.kwargs)
    except Exception:  # The arguments may be meant for another model that shares these latents.
        return
    for site in sample_sites(trace):
        fitted = latents.sites.get(site["name"])
        if fitted is None or site["is_observed"] or site["fn"].shape() == fitted.value.shape:
            continue
        sizes = {frame.name: frame.size for frame in fitted.frames}
        plates = [
            f" The plate '{frame.name}' has changed from {sizes[frame.name]} to {frame.size}."
            for frame in site["cond_indep_stack"]
            if sizes.get(frame.name, frame.size) != frame.size
        ]
        raise ModelError(
            f"The guide was fitted with '{site['name']}' of shape {tuple(fitted.value.shape)}, and "
            f"these arguments give it shape {tuple(site['fn'].shape())}.{''.join(plates)} "
            f"{_NEW_GROUPS}"
        )


def check_same(found: Latents, saved: Latents) -> None:
    """Refuse a saved guide whose latents have other names, shapes or supports."""
    try:
        found.layout.check_same(saved.layout)
    except StateError as error:
        if found.sites.keys() != saved.sites.keys():
            raise
        raise StateError(f"{error} {_NEW_GROUPS}") from None
    probe = saved.initial() + 0.25
    ours, theirs = found.constrain(probe.to(found.initial())), saved.constrain(probe)
    for name, value in theirs.items():
        if not torch.allclose(ours[name].to(value), value, rtol=1e-4):
            raise StateError(
                f"The saved state is for a different model: '{name}' has support "
                f"{saved.sites[name].support} there and {found.sites[name].support} here."
            )
