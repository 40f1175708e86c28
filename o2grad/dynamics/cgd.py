"""SGD that leaves out the gradient's components along chosen eigenvectors of the Hessian."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from o2grad.curvature.arguments import finite, whole_number
from o2grad.curvature.hessian import Hessian
from o2grad.curvature.spectrum import Spectrum
from o2grad.dynamics.measures import identity, orthonormal_columns, spectrum_of
from o2grad.dynamics.pruning import Pruning, in_model_order, matched
from o2grad.errors import O2Error
from o2grad.linalg.basis import Basis
from o2grad.state.modes import exact_arithmetic

Curvature = Hessian | Spectrum | Tensor
_CHOICES = {"prune_set": ("chaotic", "neg", "pos"), "prune_k": ("top_abs", "rand")}
_SGD = ("lr", "momentum", "dampening", "weight_decay", "nesterov")
_SHARED = (*_CHOICES, "k", "prune_start", "gamma", "noise", "noise_fac", "prune_global")


class CGD(Optimizer):
    """SGD on the gradient ``g − gamma · V Vᵀ g``, where `V` holds the pruned directions.

    Those are the eigenvectors with ``λ < 0`` (`prune_set` ``"neg"``), ``λ > 0`` (``"pos"``), or
    ``(1 − lr λ)² > 1`` (``"chaotic"``), never the null space; or the columns of `prune_global`.
    At most `k` are taken, by ``"top_abs"`` or at random. `prune_start` plain steps come first.
    `noise` adds Gaussian noise along each, scaled by `noise_fac` or the mean absolute gradient.
    """

    last_pruned = 0
    """How many directions the last step pruned."""
    _pruning: Pruning | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        prune_set: str = "chaotic",
        k: int | None = None,
        prune_k: str = "top_abs",
        prune_start: int = 0,
        gamma: float = 1,
        noise: bool = False,
        noise_fac: float | None = None,
        prune_global: Tensor | None = None,
    ) -> None:
        if prune_global is not None:
            prune_global = orthonormal_columns(prune_global, "prune_global")
        values = (lr, momentum, dampening, weight_decay, nesterov, prune_set, prune_k, k)
        further = (prune_start, gamma, noise, noise_fac, prune_global)
        defaults = dict(zip((*_SGD, *_SHARED), (*values, *further), strict=True))
        # The first group counts the steps and holds the seed, so that `state_dict` has them.
        super().__init__(params, defaults | {"steps": 0, "seed": None})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = param_group if isinstance(param_group, dict) else {}
        if shared := [name for name in _SHARED if name in given]:
            raise O2Error(
                f"{shared[0]} applies to the whole Hessian, so no parameter group can have its "
                "own. Pass it to CGD itself."
            )
        _check_options(self.defaults | given)
        super().add_param_group(param_group)

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        hessian: Curvature | Callable[[], Curvature] | None = None,
    ) -> Any:
        """`hessian` may also be a function, such as `model.hessian`, called after `closure`.

        It is not needed before `prune_start`, nor with `prune_global`. ``.grad`` stays as it is.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        options = self.param_groups[0]
        parameters = [p for g in self.param_groups for p in g["params"] if p.requires_grad]
        self._pruning, pruned = None, {}
        if options["steps"] >= options["prune_start"] and parameters:
            if options["prune_global"] is None and callable(hessian):
                hessian = hessian()
            with exact_arithmetic(parameters[0].device):
                self._pruning = self._choose(hessian, parameters)
                pruned = self._prune(self._pruning)
        with torch.no_grad():
            for group in self.param_groups:
                self._descend(group, pruned)
        self.last_pruned = 0 if self._pruning is None else self._pruning.coordinates.shape[1]
        options["steps"] += 1
        return loss

    def _choose(self, hessian: Any, parameters: list[Tensor]) -> Pruning:
        options = self.param_groups[0]
        basis: Basis
        if (coordinates := options["prune_global"]) is not None:
            parameters, basis = in_model_order(parameters), identity(len(coordinates))
            candidates = torch.arange(coordinates.shape[1], device=coordinates.device)
        else:
            if hessian is None:
                raise O2Error(
                    "CGD needs this step's Hessian. Call optimizer.step(hessian=model.hessian())."
                )
            if isinstance(hessian, Hessian):
                hessian, parameters = matched(hessian, parameters)
            else:
                parameters = in_model_order(parameters)
            spectrum = spectrum_of(hessian, parameters[0].dtype)
            basis, coordinates = spectrum._basis, spectrum._coordinates
            order = spectrum.values.abs().argsort(descending=True, stable=True)
            candidates = order[self._in_set(spectrum.values)[order]]
        if basis.size != (size := sum(p.numel() for p in parameters)):
            raise O2Error(
                f"The directions to prune have {basis.size:,} rows, but the optimizer has {size:,} "
                "trainable entries. Take them by exactly its parameters, or pass model.hessian()."
            )
        if options["k"] is not None and options["k"] < len(candidates):
            if options["prune_k"] == "rand":
                shuffle = torch.randperm(len(candidates), generator=self._random(0), device="cpu")
                candidates = candidates[shuffle.to(candidates.device)]
            candidates = candidates[: options["k"]]
        return Pruning(parameters, basis, coordinates[:, candidates], float(options["gamma"]))

    def _in_set(self, values: Tensor) -> Tensor:
        chosen = self.param_groups[0]["prune_set"]
        if chosen != "chaotic":
            return values < 0 if chosen == "neg" else values > 0
        rates = [float(group["lr"]) for group in self.param_groups]
        unstable = values * max(rates) > 2
        if not torch.equal(unstable, values * min(rates) > 2):
            raise O2Error(
                f"The eigenvalue {values[unstable][0]:.3g} is chaotic at one group's learning rate "
                "and not at another's. Give all groups one rate, or use prune_set='neg'."
            )
        return (values < 0) | unstable

    def _prune(self, pruning: Pruning) -> dict[Tensor, Tensor]:
        options, parameters = self.param_groups[0], pruning.parameters
        parts = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
        gradient = torch.cat([part.flatten() for part in parts]).unsqueeze(1)
        noise: Tensor | float = 0.0
        if options["noise"]:
            scale = gradient.abs().mean() if options["noise_fac"] is None else options["noise_fac"]
            count = pruning.coordinates.shape[1]
            draws = torch.randn(count, 1, generator=self._random(1), device="cpu")
            noise = scale * draws.to(gradient)
        pruning.remove(gradient, noise)
        parts = gradient.split([p.numel() for p in parameters])
        return {p: part.view(p.shape).to(p) for p, part in zip(parameters, parts, strict=True)}

    def _random(self, stream: int) -> torch.Generator:
        """One seed comes from the global generator, so that a resumed run draws the same."""
        options = self.param_groups[0]
        if options["seed"] is None:
            options["seed"] = int(torch.randint(2**62, (), device="cpu"))
        return torch.Generator().manual_seed(options["seed"] + 2 * options["steps"] + stream)

    def _descend(self, group: dict[str, Any], pruned: dict[Tensor, Tensor]) -> None:
        moving = [p for p in group["params"] if p.grad is not None]
        gradients = [pruned.get(p, p.grad.to_dense()) for p in moving]
        buffers = [self.state.get(p, {}).get("momentum_buffer") for p in moving]
        options = {name: group[name] for name in _SGD}
        sgd(moving, gradients, buffers, foreach=False, maximize=False, **options)
        if group["momentum"]:
            for parameter, buffer in zip(moving, buffers, strict=True):
                self.state[parameter]["momentum_buffer"] = buffer


def _check_options(options: dict[str, Any]) -> None:
    for name, choices in _CHOICES.items():
        if options[name] not in choices:
            raise O2Error(f"{name} cannot be {options[name]!r}. Pass one of {choices}.")
    for name in ("lr", "momentum", "dampening", "weight_decay", "gamma"):
        finite(options[name], name, 0)
    if options["gamma"] > 1:
        raise O2Error(f"gamma is a share, so it cannot be {options['gamma']}. Pass 0 to 1.")
    whole_number(options["prune_start"], "prune_start", 0)
    if options["k"] is not None:
        whole_number(options["k"], "k", 0)
    if options["noise"] not in (False, True):
        raise O2Error(f"noise cannot be {options['noise']!r}. Pass True, and noise_fac as scale.")
    if options["noise_fac"] is not None:
        finite(options["noise_fac"], "noise_fac", 0)
    if options["nesterov"] and (not options["momentum"] or options["dampening"]):
        raise O2Error("nesterov needs a momentum and no dampening. Pass momentum=0.9, say.")
