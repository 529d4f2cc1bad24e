"""Fixed draws of one network, stacked so that `vmap` can run several at once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..core.errors import StateError, SWAGError, check_positive
from ..core.layout import FlatLayout
from ..core.private import quiet_vmap, runs_as_written, tree_leaves
from .averager import Averager
from .batches import Batch, forward_of
from .draws import Draw, Tuning
from .evaluation import DrawRunner, select
from .likelihoods import Likelihood
from .weights import NetworkWeights, named_tensors

#: A `Predictor` runs as many draws at once as keep their largest tensor within this many bytes.
#: Larger tensors fall out of the processor's cache, and then one draw at a time is as fast.
GROUP_BYTES = 8 << 20


@dataclass(eq=False)
class DrawStack:
    """Draws that have the same network, tuning and share of the average.

    `vmap` runs whatever does not depend on a stacked tensor only once. So the layers before the
    first collected weight cost one pass for all draws.

    Attributes:
        stacked: The chosen weights, and the buffers that differ between draws, with draws first.
        shared: The other buffers.
    """

    weights: NetworkWeights
    stacked: dict[str, Tensor]
    shared: dict[str, Tensor]
    share: float
    tuning: Tuning
    train_modules: tuple[type, ...] = ()
    #: How many draws run together, by the order of magnitude of the inputs.
    _group_sizes: dict[tuple[int, ...], int] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return next(iter(self.stacked.values())).shape[0]

    def draw(self, number: int) -> Draw:
        buffers = {**self.shared, **self.own_values(number)}
        flat = torch.cat([buffers.pop(name).reshape(-1) for name in self.weights.layout.shapes])
        return Draw(self.weights, flat, self.share, self.tuning, False, buffers, self.train_modules)

    def own_values(self, draws: int | slice) -> dict[str, Tensor]:
        if draws == slice(0, len(self)):
            return self.stacked
        return {name: values[draws] for name, values in self.stacked.items()}

    def check_portable(self, action: str) -> None:
        """Refuse draws that are more than values for a plain network's tensors."""
        if not self._is_plain():
            raise SWAGError(
                f"Draws of MC dropout, of a linearised network or of sharded weights cannot be "
                f"{action}, because they are more than values for an ordinary network's weights. "
                "Make the Predictor where it is used, or from a SWAG on an unsharded network."
            )

    def add_to(self, averager: Averager, runner: DrawRunner) -> None:
        """Run every draw on every batch of `averager`."""
        network, likelihood = self.weights.network, averager.likelihood
        # A hook that keeps what it sees would be left with `vmap`'s tensors, useless outside it.
        if len(self) == 1 or not self._is_plain() or not runs_as_written(network):
            averager.add(map(self.draw, range(len(self))), runner)
            return
        spread = self.tuning.spread(likelihood)
        for number, batch in enumerate(averager.batches):
            key = tuple(tensor.numel().bit_length() for tensor in batch.tensors())
            if key not in self._group_sizes:
                self._group_sizes[key] = self._group_size(batch, likelihood, runner)
            size, done = self._group_sizes[key], 0
            while size > 1 and done < len(self):
                count = min(size, len(self) - done)
                stacked = self._together(slice(done, done + count), batch, likelihood)
                if stacked is None:
                    break
                stacked = runner.gathered(stacked)
                averager.add_stacked(number, batch, stacked, count, self.share, spread)
                done += count
            for draw in range(done, len(self)):
                selected = self._run(self.own_values(draw), batch, likelihood)
                averager.add_one(number, batch, runner.gathered(selected), self.share, spread)
            if not done:  # Reached only if the inputs are sound, so `vmap` was at fault.
                self._group_sizes[key] = 1

    def state(self, save_fixed: bool) -> dict[str, Any]:
        self.check_portable("saved")
        fixed = {**self.weights.fixed(), **self.weights.overrides}
        return {
            "layout": self.weights.layout.state(),
            "stacked": {
                name: values
                for name, values in self.stacked.items()
                if name in fixed or name in self.weights.layout.shapes
            },
            "shared": {name: value for name, value in self.shared.items() if name in fixed},
            "fixed": fixed if save_fixed else None,
            "share": self.share,
            "tuning": asdict(self.tuning),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], network: nn.Module) -> "DrawStack":
        saved = FlatLayout.from_state(state["layout"])
        live = named_tensors(NetworkWeights(network, "*").network)
        shapes = {name: values.shape[1:] for name, values in state["stacked"].items()}
        shapes |= {name: value.shape for name, value in state["shared"].items()}
        here = {name: live[name].shape for name in shapes if name in live}
        FlatLayout(here).check_same(FlatLayout(shapes))
        weights = NetworkWeights(network, list(saved.shapes))
        if len({len(values) for values in state["stacked"].values()}) != 1:
            raise StateError("The saved state is damaged: its draws are incomplete.")
        if state["fixed"] is not None:
            weights.overrides = weights.differing(state["fixed"])
        stacked, shared = (
            {name: value.to(live[name], copy=True) for name, value in state[part].items()}
            for part in ("stacked", "shared")
        )
        share = check_positive("The saved share", state["share"])
        return cls(weights, stacked, shared, share, Tuning(**state["tuning"]))

    def _is_plain(self) -> bool:
        return self.weights.is_plain and not self.train_modules

    def _run(self, values: Mapping[str, Tensor], batch: Batch, likelihood: Likelihood) -> Any:
        with self.weights.holding({**self.shared, **values}) as network:
            return select(forward_of(network)(batch), batch, likelihood)

    def _together(self, draws: slice, batch: Batch, likelihood: Likelihood) -> Any:
        """The stacked outputs, or None if `vmap` cannot run this network, as for an LSTM."""

        def run(*values: Tensor) -> Any:
            return self._run(dict(zip(self.stacked, values, strict=True)), batch, likelihood)

        with suppress(RuntimeError, ValueError, TypeError), quiet_vmap():
            return torch.vmap(run)(*self.own_values(draws).values())
        return None

    def _group_size(self, batch: Batch, likelihood: Likelihood, runner: DrawRunner) -> int:
        """Run one draw, to see how much memory each draw of a group would take."""
        values = self.own_values(0)
        with _LargestTensors(values.values()) as largest:
            selected = self._run(values, batch, likelihood)
        runner.check_outputs(selected, self.weights.network, batch, likelihood)
        # Each group repeats the shared layers, so it may take as much memory as they do anyway.
        return max(1, max(GROUP_BYTES, largest.shared) // largest.dependent)


class _LargestTensors(TorchFunctionMode):
    """Measures the largest tensor computed from `sources`, and the largest other, in bytes."""

    def __init__(self, sources: Iterable[Tensor]) -> None:
        super().__init__()
        self.dependent = self.shared = 1
        self._dependent = WeakIdKeyDictionary((source, True) for source in sources)

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_dependent = any(tensor in self._dependent for tensor in inputs)
        for output in (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            is_view = any(_share_memory(output, tensor) for tensor in inputs)
            size = 0 if is_view else output.numel() * output.element_size()
            if is_dependent:
                self._dependent[output], self.dependent = True, max(self.dependent, size)
            else:
                self.shared = max(self.shared, size)
        return result


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.layout == second.layout == torch.strided and first.data_ptr() == second.data_ptr()


@torch.no_grad()
def stack_draws(draws: Iterable[Draw], runner: DrawRunner) -> Iterator[DrawStack]:
    """One stack for each run of like draws, with their BatchNorm statistics refreshed."""
    for (weights, share, tuning, train_modules), group in groupby(
        draws, lambda draw: (draw.weights, draw.share, draw.tuning, draw.train_modules)
    ):
        columns: dict[str, list[Tensor]] = {}
        for draw in group:
            with runner.network(draw):
                buffers = weights.buffers()
            chosen = zip(
                weights.layout.unflatten(draw.flat).items(), weights.tensors(), strict=True
            )
            for (name, value), live in chosen:
                columns.setdefault(name, []).append(value.to(live, copy=True))
            for name, value in buffers.items():
                column = columns.setdefault(name, [])
                column.append(column[0] if column and _is_same(column[0], value) else value)
        stacked, shared = {}, {}
        for name in list(columns):
            column = columns.pop(name)  # One at a time, so that no draw is held twice.
            if name in buffers and all(value is column[0] for value in column):
                shared[name] = column[0]
            else:
                stacked[name] = torch.stack(column)
        yield DrawStack(weights, stacked, shared, share, tuning, train_modules)


def _is_same(first: Tensor, other: Tensor) -> bool:
    """Sparse buffers, such as a graph's edges, are not statistics, and cannot be compared."""
    return first.layout != torch.strided or torch.equal(first, other)
