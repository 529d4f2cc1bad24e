"""A fixed set of draws, for serving."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import nn

from ..core.errors import StateError, SWAGError, check_count
from ..core.files import PathLike, read_state, write_state
from ..core.memory import check_memory
from .averager import Averager
from .batches import Batches, BatchParser, Unpack
from .evaluation import DrawRunner
from .likelihoods import Likelihood, LikelihoodLike, as_likelihood, likelihood_from, options_of
from .model_average import ModelAverage
from .posterior import Draw, NetworkPosterior, Tuning, deal, likelihood_for
from .predict import check_posterior, predict
from .prediction import Prediction
from .stack import DrawStack, stack_draws

_KIND = "Predictor"


class Predictor(NetworkPosterior):
    """Draws weights and refreshes BatchNorm once, so that each call costs only forward passes.

    It holds `num_samples` copies of the collected weights, and gives the same answer to the same
    input. Where it can, it runs the draws together, and then the layers before the first collected
    weight run only once. The arguments are those of `predict`.
    """

    def __init__(
        self,
        posterior: NetworkPosterior,
        likelihood: LikelihoodLike | None = None,
        num_samples: int = 30,
        bn_data: Any = None,
        generator: torch.Generator | None = None,
        *,
        antithetic: bool = False,
        unpack: Unpack | None = None,
    ) -> None:
        check_posterior(posterior)
        self.weights, self.tuning = posterior.weights, posterior.tuning
        self.likelihood, self.unpack = likelihood_for(posterior, likelihood), unpack
        like = self.weights.reference()
        check_memory(
            check_count("num_samples", num_samples)
            * self.weights.layout.size
            * like.element_size(),
            like.device,
            f"Keeping {num_samples:,} draws",
            "Keep fewer, or use predict(), which streams over draws.",
        )
        runner = DrawRunner(self.weights.network, bn_data, unpack)
        with torch.inference_mode(False):
            draws = posterior.draws(num_samples, generator, antithetic)
            self._stacks = list(stack_draws(draws, runner))

    def __call__(
        self,
        inputs: Any,
        *,
        targets: Any = None,
        keep_draws: bool = False,
        batch_size: int | None = None,
        **options: Any,
    ) -> Prediction:
        """Predict, with any of `predict`'s keyword-only options."""
        unpack = options.pop("unpack", self.unpack)
        if options:
            given = {"targets": targets, "keep_draws": keep_draws, "batch_size": batch_size}
            return predict(self, inputs, unpack=unpack, **given, **options)
        parser = BatchParser(self.weights.network, labelled=False, unpack=unpack)
        batches = Batches("inputs", inputs, parser, batch_size=batch_size)
        averager = Averager(batches, self.likelihood, targets, keep_draws)
        runner = DrawRunner(self.weights.network, bn_data=False)
        with torch.no_grad():
            for stack in self._stacks:
                stack.add_to(averager, runner)
            return averager.result()

    def to_module(self) -> nn.Module:
        """An ordinary module that maps the network's inputs to ``(mean, variance)``.

        It is a copy, in eval mode, that `torch.export` and ONNX can take. Its results are the
        `mean` and `variance` of this predictor's `Prediction`.
        """
        with torch.inference_mode(False):
            return ModelAverage(self._stacks, self.likelihood)

    def save(self, path: PathLike, *, save_fixed: bool = True) -> None:
        """Write the draws, their statistics, the tuning and the likelihood to one file.

        Args:
            save_fixed: Save the weights that were not collected too. Turn it off for a large
                frozen network that you restore yourself.
        """
        state = {
            "likelihood": self.likelihood.name,
            "likelihood_options": options_of(self.likelihood),
            "stacks": [stack.state(save_fixed) for stack in self._stacks],
        }
        write_state(path, _KIND, state)

    @classmethod
    def load(
        cls,
        path: PathLike,
        net: nn.Module | Sequence[nn.Module],
        likelihood: LikelihoodLike | None = None,
        *,
        unpack: Unpack | None = None,
    ) -> Self:
        """The predictor that `save` wrote. It needs no collector and no training data.

        Args:
            net: A network of the same architecture, which is not changed. For a mixture of
                different architectures, a list with one for each member.
            likelihood: Needed only if the saved one holds a function, which no file can.
            unpack: As for `predict`.
        """
        state = read_state(path, _KIND)
        predictor = cls.__new__(cls)
        try:
            saved = state["stacks"]
            networks: list[Any] = list(net) if isinstance(net, list | tuple) else [net] * len(saved)
            if len(networks) != len(saved):
                raise StateError(
                    f"The saved predictor has {len(saved)} members, and {len(networks)} networks "
                    "were given. Give one for each, or one that serves them all."
                )
            with torch.inference_mode(False):
                predictor._stacks = list(map(DrawStack.from_state, saved, networks))
            first = predictor._stacks[0]
            if likelihood is None:
                likelihood = likelihood_from(state["likelihood"], state["likelihood_options"])
        except SWAGError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise StateError(f"The saved state is damaged: {error!r}.") from error
        predictor.weights, predictor.tuning = first.weights, first.tuning
        predictor.likelihood, predictor.unpack = as_likelihood(likelihood), unpack
        return predictor

    def draws(
        self,
        num_samples: int,
        generator: torch.Generator | None = None,
        antithetic: bool = False,
        tuning: Tuning | None = None,
    ) -> Iterator[Draw]:
        return (stack.draw(number) for stack in self._stacks for number in range(len(stack)))

    def _equal_draws(
        self, count: int, generator: torch.Generator | None, tuning: Tuning | None = None
    ) -> Iterator[Draw]:
        shares = [stack.share for stack in self._stacks for _ in range(len(stack))]
        pairs = zip(self.draws(count), deal(count, shares, generator), strict=True)
        return (draw for draw, times in pairs for _ in range(times))

    def _known_likelihood(self) -> Likelihood:
        return self.likelihood
