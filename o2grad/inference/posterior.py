"""`Posterior`: the Laplace approximation of the distribution of a trained model's parameters."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from o2grad.curvature.arguments import positive, whole_number
from o2grad.curvature.dataset.loader import LoaderTapes
from o2grad.curvature.hessian import Hessian
from o2grad.curvature.own_pass import OwnPass
from o2grad.curvature.sample_gradients import require_all_samples
from o2grad.errors import O2Error, require_finite
from o2grad.inference.census import CountedSource
from o2grad.inference.jacobians import jacobians
from o2grad.inference.structure import (
    Kind,
    Structure,
    StructuredCurvature,
    check_arguments,
    hessian_over,
)
from o2grad.linalg.wide import widened
from o2grad.memory import allocation
from o2grad.model import O2Model
from o2grad.timing import progress

# The memory for the Jacobians of one piece of a batch, unless the model's budget is smaller.
_PIECE_BYTES = 2**27
# `tune` searches log(prior precision / likelihood's factor) between minus and plus this bound.
_SEARCH_RANGE = 60


class Posterior:
    """The Laplace approximation: a Gaussian around a trained model's parameters.

    Each sample's own loss is taken as its negative log-likelihood, and the prior is a Gaussian
    around zero. The precision is ``Σ_n G_n + prior·I``, where ``G_n`` is the Gauss-Newton matrix
    of sample `n`'s own loss. It stays at the model's present state, whatever happens to that later.
    Frozen parameters are constants, so freezing all layers but the last gives last-layer Laplace.
    With several labels to a sample, or with ignored targets, a mean is no log-likelihood: give such
    a criterion ``reduction="sum"``. `nn.MSELoss` is right either way.

    Args:
        model: A trained model with a criterion, in evaluation mode.
        batches: The training set: a loader or a list of batches, as for `O2Model.hessian_over`,
            or one pair of tensors.
        structure: How ``Σ G_n`` is held: as KFAC, as its diagonal, or in full.
        prior: The prior's precision.
        noise: For regression with `nn.MSELoss`, the standard deviation of the targets around the
            outputs. Without it, `tune` fits one, and until then it is what the loss implies:
            ``√½`` for a sum, and ``√(C/2)`` for a mean over C outputs.
        kind: ``"sampled"`` or ``"empirical"`` takes that `Hessian.fisher` in place of ``G``, which
            is faster where a sample has many outputs.
        corrected: Take EKFAC in place of KFAC.

    Attributes:
        mean: The trainable parameters, as a vector in the order of a `Hessian`'s rows.

    Raises:
        O2Error: If an argument is out of range, if samples interact or dropout is on, if the
            criterion is not convex, or if the structure does not fit in memory.

    >>> model = O2Model(nn.Linear(1, 1, bias=False), nn.MSELoss())
    >>> posterior = Posterior(model, [(torch.ones(3, 1), torch.zeros(3, 1))], noise=1)
    >>> mean, covariance = posterior.predict(torch.tensor([[2.0]]))
    >>> covariance.round(decimals=4)  # 2² / (3 + 1)
    tensor([[[1.]]])
    """

    def __init__(
        self,
        model: O2Model,
        batches: Iterable[Any],
        *,
        structure: Structure = "kronecker",
        prior: float = 1.0,
        noise: float | None = None,
        kind: Kind = "exact",
        corrected: bool = False,
    ) -> None:
        check_arguments(model, structure, kind, corrected)
        criterion = model.criterion.function
        self._is_regression = type(criterion) is nn.MSELoss or criterion is F.mse_loss
        self._model, self.prior, self._fits_noise = model, prior, noise is None
        if noise is not None:
            self.noise = noise
        with progress.reading("Posterior()", self._shows_progress()):
            with progress.aside():
                h = hessian_over(model, batches)
            self._layout, (term,) = h._layout, h._operator.terms
            source = term.source
            assert isinstance(source, LoaderTapes)
            # Measuring and holding the tapes pays only if a second pass follows.
            source.keeps &= corrected or structure == "full" or kind == "empirical"
            counted = CountedSource(source, self._layout.offsets)
            h = Hessian(h._operator.replace([term._replace(source=counted)]))
            self._curvature = StructuredCurvature(h, structure, kind, corrected)
        require_all_samples(h._operator)
        assert counted.census is not None
        self._census = census = counted.census
        self._loss = census.to_own_loss * source.loss
        """The sum of the samples' own losses."""
        self._implied_variance = census.outputs / census.samples / 2 if census.averages else 1 / 2
        if self._is_regression and noise is None:
            self._noise = self._implied_variance**0.5
        self.mean = h.flatten(self._layout.parameters)
        self._own_pass = OwnPass(model, model.module, torch.sum)
        self._snapshot = self._own_pass.snapshot(())

    @property
    def prior(self) -> float:
        """The prior's precision. It can be set, which costs nothing."""
        return self._prior

    @prior.setter
    def prior(self, value: float) -> None:
        self._prior = positive(value, "prior")

    @property
    def noise(self) -> float | None:
        """The targets' standard deviation, or `None` unless this is a regression. It can be set."""
        return self._noise if self._is_regression else None

    @noise.setter
    def noise(self, value: float) -> None:
        if not self._is_regression:
            raise O2Error(
                "Only a regression with nn.MSELoss has a noise. Leave it out: any other criterion "
                "is the negative log-likelihood itself."
            )
        self._noise, self._fits_noise = positive(value, "noise"), False

    def __repr__(self) -> str:
        noise = f", noise {self._noise:.3g}" if self._is_regression else ""
        return f"Posterior({len(self.mean):,} parameters, prior {self.prior:.3g}{noise})"

    def log_evidence(self) -> Tensor:
        """The logarithm of the marginal likelihood of the training set, as a scalar tensor."""
        factor = self._likelihood_factor
        fit = factor * self._loss + self.prior / 2 * widened(self.mean).square().sum()
        if self._is_regression:
            fit += self._census.outputs / 2 * math.log(2 * math.pi * self._noise**2)
        occam = (self._values() * (factor / self.prior)).log1p_().sum() / 2
        return -(fit + occam).to(self.mean)

    def tune(self) -> float:
        """Set `prior` to the value with the largest evidence; also `noise`, unless that was given.

        Returns:
            The new `prior`.

        Raises:
            O2Error: If the evidence has no maximum, as with parameters that are all zero.
        """
        values, count = self._values(), self._census.outputs
        square_norm = widened(self.mean).square().sum().item()
        fits_noise = self._is_regression and self._fits_noise

        def conditions(ratio: float) -> tuple[float, float]:
            """At the maximum, by MacKay's equations: the prior, and the likelihood's factor."""
            determined = (values / (values + ratio)).sum().item()
            factor = (
                (count - determined) / 2 / self._loss if fits_noise else self._likelihood_factor
            )
            return determined / square_norm, factor

        def is_too_large(exponent: float) -> bool:
            prior, factor = conditions(ratio := math.exp(exponent))
            return ratio * factor > prior

        is_degenerate = not square_norm or (fits_noise and not self._loss)
        if is_degenerate or is_too_large(-_SEARCH_RANGE) or not is_too_large(_SEARCH_RANGE):
            raise O2Error(
                "The evidence has no maximum, because the parameters, their curvature or the "
                "residuals are zero. Train the model first, or set the prior and noise yourself."
            )
        self._prior, factor = conditions(math.exp(_bisect(is_too_large, _SEARCH_RANGE)))
        if fits_noise:
            self._noise = (self._implied_variance / factor) ** 0.5
        return self._prior

    @progress.read()
    def predict(self, inputs: Any) -> tuple[Tensor, Tensor]:
        """The mean and covariance of the net's outputs, linearised in the parameters.

        It works through the batch in pieces, so memory does not grow with the batch.

        Args:
            inputs: N samples along the first axis. A tuple is several arguments of the net, and a
                mapping may be keywords, as in `O2Model.get_hessian_from_input`.

        Returns:
            The outputs, and the N × C × C covariance of each sample's C entries. For regression,
            add ``noise ** 2`` to its diagonal to get that of the targets.

        Raises:
            O2Error: If the net does not return one tensor with a row for each sample, or if one
                sample's Jacobian does not fit in memory.
        """
        layout, curvature, means, covariances = self._layout, self._curvature, [], []
        room = min(_PIECE_BYTES, self._model._budget().spare / 4)
        with self._own_pass.isolated(self._snapshot):
            for mean, rows in jacobians(
                self._own_pass, inputs, layout, room, curvature.keeps_factors
            ):
                width = mean[0].numel()
                covariance = self.mean.new_zeros(len(mean), width, width)
                with torch.no_grad(), progress.aside():
                    for part in curvature.applied(self._deviations, rows, width).parts.values():
                        covariance += part.sample_grams()
                require_finite(covariance.sum())
                means.append(mean)
                covariances.append((covariance + covariance.mT) / 2)
                del rows
        return torch.cat(means), torch.cat(covariances)

    def sample(self, n: int, *, generator: torch.Generator | None = None) -> Tensor:
        """Random parameters from the posterior, as the rows of an n × P matrix.

        `torch.nn.utils.vector_to_parameters` puts one into the net's trainable parameters.

        Args:
            n: How many.
            generator: The source of the random numbers; by default, the global one.

        Raises:
            O2Error: If `n` is not a positive integer, or the samples do not fit in memory.
        """
        n, mean = whole_number(n, "n"), self.mean
        what = f"Drawing {n:,} samples"
        allocation.require(3 * n * mean.nbytes, mean.device, what, "Draw fewer at a time.")
        noise = mean.new_empty(n, len(mean)).normal_(generator=generator)
        return self._curvature.matrix.apply(self._deviations, noise.T).T + mean

    @property
    def _likelihood_factor(self) -> float:
        """What the samples' own losses are multiplied by in the negative log-likelihood."""
        return self._implied_variance / self._noise**2 if self._is_regression else 1.0

    def _values(self) -> Tensor:
        """The eigenvalues of ``Σ G_n``, without some that are zero."""
        return widened(self._curvature.values) * self._census.to_own_loss

    def _deviations(self, values: Tensor) -> Tensor:
        """The standard deviations along eigenvectors, from the curvature's own eigenvalues."""
        return (values * (self._census.to_own_loss * self._likelihood_factor) + self.prior).rsqrt()

    def _shows_progress(self) -> bool | None:
        return self._model._shows_progress()


def _bisect(is_above: Callable[[float], bool], bound: float) -> float:
    """The point within `bound` of zero from which on a condition holds."""
    low, high = -bound, bound
    while high - low > 1e-9:
        middle = (low + high) / 2
        low, high = (low, middle) if is_above(middle) else (middle, high)
    return low
