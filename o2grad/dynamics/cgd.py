"""`CGD`: SGD that leaves out the gradient's components along chosen eigenvectors of the Hessian."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from o2grad.curvature.arguments import finite, whole_number
from o2grad.curvature.hessian import Hessian
from o2grad.curvature.spectrum import Spectrum
from o2grad.dynamics.measures import identity_basis, orthonormal_columns, spectrum_of
from o2grad.dynamics.row_order import NetOrder, RowOrder
from o2grad.errors import O2Error
from o2grad.linalg.basis import Basis
from o2grad.linalg.frame import Frame
from o2grad.state.modes import exact_arithmetic

Curvature = Hessian | Spectrum | Tensor
_CHOICES = {"prune_set": ("chaotic", "neg", "pos"), "prune_k": ("top_abs", "rand")}
_SGD_OPTIONS = ("lr", "momentum", "dampening", "weight_decay", "nesterov")
_PRUNING_OPTIONS = (*_CHOICES, "k", "prune_start", "gamma", "noise", "noise_fac", "prune_global")


class Pruning(NamedTuple):
    """The orthonormal directions ``V = basis @ coordinates``, with rows from `parameters`."""

    parameters: list[Tensor]
    basis: Basis | Frame
    coordinates: Tensor
    share: float
    """How much of a vector's component along them is removed."""

    def remove(self, vectors: Tensor, replacement: Tensor | float = 0.0) -> None:
        """``vectors += V (replacement − share · Vᵀ vectors)``, in the dtype of `vectors`."""
        basis, coordinates = self.basis.to(vectors.dtype), self.coordinates.to(vectors)
        weights = replacement - self.share * (coordinates.T @ basis.project(vectors))
        basis.add_expanded(vectors, coordinates @ weights)


class CGD(Optimizer):
    """SGD on the gradient ``g − gamma · V Vᵀ g``, where the columns of `V` are pruned directions.

    They are eigenvectors of the Hessian that `step` is given, and never lie in its null space.
    Weight decay and momentum act on the pruned gradient. The keyword-only options hold for all
    parameter groups.

    Args:
        params: The parameters, or groups of them, as for any optimizer.
        lr: The learning rate.
        momentum: As for `torch.optim.SGD`.
        dampening: As for `torch.optim.SGD`.
        weight_decay: As for `torch.optim.SGD`.
        nesterov: As for `torch.optim.SGD`.
        prune_set: Which eigenvalues λ are pruned: ``"neg"`` or ``"pos"`` by their sign, or
            ``"chaotic"`` for those that a step amplifies, ``λ < 0`` or ``λ > 2 / lr``.
        k: The most directions to prune in one step; `None` for the whole set.
        prune_k: Which `k` of the set: any (``"rand"``), or the largest in size (``"top_abs"``). In
            the chaotic set, that size is the step's amplification ``|1 − lr · λ|``.
        prune_start: The first step that prunes, counted from 0. Earlier ones are plain SGD.
        gamma: The share of each pruned component that is removed, from 0 to 1.
        noise: Whether to add Gaussian noise along each pruned direction.
        noise_fac: The noise's standard deviation; `None` for the mean absolute gradient.
        prune_global: P × m fixed directions to prune in place of eigenvectors, the most
            important first. Rows follow ``net.parameters()``. `False` is the same as `None`.

    Attributes:
        last_pruned: How many directions the last step pruned.

    Raises:
        O2Error: If an option is out of range, the columns of `prune_global` are not independent,
            or a group sets a keyword-only option.

    Example:
        >>> from o2grad import O2Model
        >>> model = O2Model(torch.nn.Linear(2, 1, bias=False))
        >>> optimizer = CGD(model.parameters(), lr=0.1, prune_set="neg")
        >>> saddle = model.module.weight.square() @ torch.tensor([1.0, -1.0])
        >>> model.watch(saddle.sum()).backward()
        >>> optimizer.step(hessian=model.hessian())
        >>> optimizer.last_pruned
        1
    """

    last_pruned = 0
    _pruning: Pruning | None = None
    """What the last step pruned, which `Lyapunov` removes from the tangents too."""
    _net_orders: dict[int, NetOrder] | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        prune_set: Literal["chaotic", "neg", "pos"] = "chaotic",
        k: int | None = None,
        prune_k: Literal["top_abs", "rand"] = "top_abs",
        prune_start: int = 0,
        gamma: float = 1,
        noise: bool = False,
        noise_fac: float | None = None,
        prune_global: Tensor | Literal[False] | None = None,
    ) -> None:
        if prune_global is False:
            prune_global = None
        if prune_global is not None:
            prune_global = orthonormal_columns(prune_global, "prune_global")
        values = (lr, momentum, dampening, weight_decay, nesterov, prune_set, prune_k, k)
        further = (prune_start, gamma, noise, noise_fac, prune_global)
        defaults = dict(zip((*_SGD_OPTIONS, *_PRUNING_OPTIONS), (*values, *further), strict=True))
        # The first group counts the steps and holds the seed, so that `state_dict` has them.
        super().__init__(params, defaults | {"steps": 0, "seed": None})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters to train, with their own SGD options.

        Args:
            param_group: The parameters under ``"params"``, and any options such as ``"lr"``.

        Raises:
            O2Error: If an option is out of range, or is one of the keyword-only options.
        """
        given = param_group if isinstance(param_group, dict) else {}
        if shared := [name for name in _PRUNING_OPTIONS if name in given]:
            raise O2Error(
                f"{shared[0]} applies to the whole Hessian, so no parameter group can have its "
                "own. Pass it to CGD itself."
            )
        _check_options(self.defaults | given)
        super().add_param_group(param_group)
        self._net_orders = RowOrder(self.param_groups).known

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_net_orders": self._net_orders}

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        hessian: Curvature | Callable[[], Curvature] | None = None,
    ) -> Any:
        """Prune the gradient and take one step. ``.grad`` stays as it is.

        Args:
            closure: A function that computes the loss and calls its ``backward()``.
            hessian: This step's curvature: a `Hessian`, a `Spectrum`, a P × P matrix, or a
                function such as `model.hessian` that gives one and is called after `closure`. The
                rows of a `Spectrum` or a matrix follow ``net.parameters()`` of the wrapped net.
                It is not needed before `prune_start`, nor with `prune_global`.

        Returns:
            What `closure` returned, or `None`.

        Raises:
            O2Error: Before any parameter moves, if `hessian` is missing or does not fit the
                parameters, if the order of its rows is unknown, or if the groups' learning rates
                disagree on whether an eigenvalue is chaotic.
        """
        if not (closure is None or callable(closure)):
            raise O2Error(
                f"The first argument of step() is a closure, not a {type(closure).__name__}. Pass "
                "the Hessian by keyword: optimizer.step(hessian=...)."
            )
        with torch.enable_grad():
            loss = None if closure is None else closure()
        options = self.param_groups[0]
        order = RowOrder(self.param_groups, self._net_orders)
        self._net_orders = order.known
        self._pruning, pruned = None, {}
        if options["steps"] >= options["prune_start"] and order.trainable:
            if options["prune_global"] is None and callable(hessian):
                hessian = hessian()
            with exact_arithmetic(order.trainable[0].device):
                self._pruning = self._choose(hessian, order)
                pruned = self._prune(self._pruning)
        with torch.no_grad():
            for group in self.param_groups:
                self._descend(group, pruned)
        self.last_pruned = 0 if self._pruning is None else self._pruning.coordinates.shape[1]
        options["steps"] += 1
        return loss

    def _choose(self, hessian: Any, order: RowOrder) -> Pruning:
        """The directions that this step prunes."""
        options = self.param_groups[0]
        basis: Basis | Frame
        if (coordinates := options["prune_global"]) is not None:
            parameters, basis = order.parameters(), identity_basis(len(coordinates))
            candidates = torch.arange(coordinates.shape[1], device=coordinates.device)
        else:
            if hessian is None:
                raise O2Error(
                    "CGD needs this step's Hessian. Call optimizer.step(hessian=model.hessian())."
                )
            if isinstance(hessian, Hessian):
                hessian, parameters = order.match(hessian)
            else:
                parameters = order.parameters()
            spectrum = spectrum_of(hessian, parameters[0].dtype)
            basis, coordinates = spectrum._basis, spectrum._coordinates
            by_size = self._sizes(spectrum.values).argsort(descending=True, stable=True)
            candidates = by_size[self._in_set(spectrum.values)[by_size]]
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

    def _sizes(self, values: Tensor) -> Tensor:
        """The sizes by which ``"top_abs"`` ranks these eigenvalues."""
        if self.param_groups[0]["prune_set"] != "chaotic":
            return values.abs()
        rate = max(float(group["lr"]) for group in self.param_groups)
        # |1 - rate λ| - 1, over the rate: the same order, and a small λ is not rounded away.
        return torch.maximum(-values, values - 2 / rate) if rate else -values

    def _in_set(self, values: Tensor) -> Tensor:
        """Which of these eigenvalues are in `prune_set`."""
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
        """The pruned gradient of each parameter that the directions cover."""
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
        """This step's generator for one kind of draw.

        Only the first seed comes from the global generator, so a resumed run draws the same.
        """
        options = self.param_groups[0]
        if options["seed"] is None:
            options["seed"] = int(torch.randint(2**62, (), device="cpu"))
        return torch.Generator().manual_seed(options["seed"] + 2 * options["steps"] + stream)

    def _descend(self, group: dict[str, Any], pruned: dict[Tensor, Tensor]) -> None:
        """SGD's step for one group, on the `pruned` gradients where there are any."""
        moving = [p for p in group["params"] if p.grad is not None]
        gradients = [pruned.get(p, p.grad.to_dense()) for p in moving]
        buffers = [self.state.get(p, {}).get("momentum_buffer") for p in moving]
        options = {name: group[name] for name in _SGD_OPTIONS}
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
