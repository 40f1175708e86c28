"""`O2Model`, the wrapper that makes a network's Hessian readable."""

import inspect
import os
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from o2grad import internals
from o2grad.backprop.builder import build_tape, build_tape_by
from o2grad.backprop.chosen import checked_tensors
from o2grad.capture import origins, resizing, scaler, signature
from o2grad.capture.custom import CustomLayers, checked_layers
from o2grad.capture.forward import run_readably
from o2grad.capture.inventory import Inventory
from o2grad.capture.loss import OF_A_LAYER, bound_loss, check_loss, watch
from o2grad.capture.record import Watcher
from o2grad.curvature import explain, results
from o2grad.curvature.batch import Batch
from o2grad.curvature.dataset.items import check_loader
from o2grad.curvature.dataset.over import term_over
from o2grad.curvature.dataset.ranks import Ranks
from o2grad.curvature.hessian import Hessian
from o2grad.curvature.layout import Layout
from o2grad.curvature.operator import Operator, Term
from o2grad.curvature.own_pass import OwnPass, is_running, local_net, root_of
from o2grad.errors import O2Error
from o2grad.memory.budget import Budget
from o2grad.memory.pages import PagePool
from o2grad.memory.sizes import parse_bytes
from o2grad.state.snapshot import trainable
from o2grad.timing import progress

AsType = Literal["dense", "sparse"]
AsFile = str | os.PathLike[str] | bool | None
_EVERY_NAME = "*"


class O2Model(nn.Module):
    """Wraps a network so that the exact Hessian of its loss can be read.

    Train as usual, with the loss from `criterion` or passed through `watch`. After its
    ``backward()``, `get_hessian` gives the matrix and `hessian` a lazy `Hessian`. The P rows follow
    the trainable entries of ``model.parameters()``, each flattened row-major. The wrapper shows the
    signature of the net's `forward`, and its public attributes, such as ``config``.

    Args:
        model: Any module. It is not changed or copied.
        criterion: A callable that returns the loss, usually as ``criterion(output, target)``.
        custom_layers: Maps layer classes of your own to `O2Module` subclasses, which puts them on
            the fast path. Other layers work without this.
        memopt: Read in small chunks, and cache nothing between reads. That is slower.
        memory_budget: The most that a read may allocate besides its result, in bytes or as text
            such as ``"2GB"``.

    Attributes:
        module: The wrapped `model`.
        criterion: An `O2Loss` around the `criterion`, whose results are watched. Any callable may
            be assigned.

    Raises:
        O2Error: If an argument is not of the kind described.

    >>> model = O2Model(nn.Linear(3, 1), nn.MSELoss())
    >>> model.criterion(model(torch.ones(4, 3)), torch.zeros(4, 1)).backward()
    >>> model.get_hessian()[0]
    tensor([2., 2., 2., 2.])
    """

    # The defaults for a pickled model that lacks these attributes.
    _memopt = False
    _memory_budget: int | None = None
    _claimed: str | None = None

    def __init__(
        self,
        model: nn.Module,
        criterion: Callable[..., Any] | None = None,
        custom_layers: CustomLayers | None = None,
        memopt: bool = False,
        *,
        memory_budget: int | str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise O2Error(
                f"O2Model wraps an nn.Module instance, not {model!r}. Put the parameters and the "
                "forward computation in one."
            )
        self.module = model
        self.training = model.training
        self._watcher = Watcher(model)
        self.criterion = bound_loss(criterion, self._watcher)
        self._custom_layers = checked_layers(custom_layers)
        self._progress: bool | None = None
        self._memopt = bool(memopt)
        if memopt not in (True, False, None):
            warnings.warn(
                f"memopt={memopt!r} counts as True, and sets no limit. For that, pass "
                f"memory_budget={memopt!r} instead.",
                stacklevel=2,
            )
        if memory_budget is not None:
            self._memory_budget = parse_bytes(memory_budget, "memory_budget")

    @signature.NetsSignature
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The output of ``module(*args, **kwargs)``, with a graph that a read can use."""
        if torch.compiler.is_dynamo_compiling():
            resizing.check_all()
            return self.module(*args, **kwargs)
        if is_running(self):
            net = local_net(self.module)
        elif self._watcher.enabled:
            net = self.module
            if _is_distributed() and torch.is_grad_enabled():
                self._watcher.replicated_by = internals.running_data_parallel()
        else:
            return self.module(*args, **kwargs)
        if torch.is_grad_enabled():
            inventory = (
                self._watcher.before_forward if net is self.module else partial(Inventory, net)
            )
            output = run_readably(net, self._custom_layers, args, kwargs, inventory)
        else:
            output = net(*args, **kwargs)
        return origins.note(self.module, output, (args, kwargs))

    def watch(self, loss: Tensor) -> Tensor:
        """Mark a loss that did not come from `criterion`, so that its backward can be read.

        Args:
            loss: A scalar that depends on this model's parameters.

        Returns:
            The same loss, watched. Call ``backward()`` on this result, or on arithmetic with it.

        Raises:
            O2Error: If `loss` is not a scalar tensor that requires grad.

        >>> model = O2Model(nn.Linear(1, 1, bias=False))
        >>> model.watch(model(torch.tensor([3.0])).square().sum()).backward()
        >>> model.get_hessian()
        tensor([[18.]])
        """
        if self._watcher.enabled and torch.is_grad_enabled():
            check_loss(loss)
        return watch(loss, self._watcher) if isinstance(loss, Tensor) else loss

    def hessian(
        self, loss: Tensor | None = None, *, by: Mapping[str, Tensor] | None = None
    ) -> Hessian:
        """The lazy Hessian of the last watched backward, or of any loss.

        Args:
            loss: A scalar whose graph is alive. It needs no watching and no ``backward()``.
            by: Tensors of the loss's graph by name, to take the place of the model's parameters:
                inputs, latents, activations or parameters. Each is a layer of the result. Where
                one feeds another, a change of the later one adds to what the earlier one causes.

        Returns:
            A `Hessian` at the parameters of the loss's forward pass, whatever happens to them
            later.

        Raises:
            O2Error: If there is no watched backward, if the loss is not finite or reaches no
                trainable parameter, or if its graph cannot be read exactly. Also if a tensor in
                `by` does not require grad, is not in the graph, or is given twice.

        >>> model = O2Model(nn.Linear(2, 1))
        >>> model.hessian(model(torch.ones(2)).square().sum()).trace()
        tensor(6.)
        >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> model.hessian(model(x).sum() + x.prod(), by={"x": x}).to_dense().tolist()
        [[0.0, 1.0], [1.0, 0.0]]
        """
        internals.require_names()
        chosen = None if by is None else checked_tensors(by)
        if loss is None:
            record = self._watcher.record()
            roots, parameters = record.roots, record.parameters
        else:
            check_loss(loss)
            parameters = trainable(self.module)
            roots = [root_of(loss, self.module, parameters)]
            scaler.mark_scaled(roots)
        if chosen is None:
            layout, tape = Layout.of(self.module, parameters), build_tape(roots, parameters)
        else:
            layout, own = Layout.of_chosen(self.module, chosen), set(map(id, self.parameters()))
            weights = {name for name, tensor in chosen.items() if id(tensor) in own}
            tape = build_tape_by(roots, chosen, weights)
        return self._hessian_of(Term(1, tape), layout, self._budget())

    @progress.read()
    def hessian_over(self, batches: Iterable[Any], *, group: Any = None) -> Hessian:
        """The lazy Hessian of the loss over a whole dataset, as if that were one batch.

        Each read sees the parameters, buffers, modes and random state of this call. It keeps the
        batches' tapes while they fit, and goes through the loader again for the others. Where
        samples interact, as in BatchNorm in training mode, the result is the weighted sum over the
        batches.

        Args:
            batches: A loader or a list, of pairs ``(inputs, target)``, longer tuples or mappings.
                The criterion gets a tuple's last entry or a mapping's ``"labels"``, ``"label"``,
                ``"target"`` or ``"y"``, and the net the rest. An epoch in progress goes on as is.
            group: A process group. Each rank passes its shard, and all get the Hessian of the
                whole. They must then make the same reads, in the same order.

        Raises:
            O2Error: If `batches` is empty or runs only once, if the criterion is not a sum or a
                mean over the samples, or if the ranks have different models.

        >>> model = O2Model(nn.Linear(1, 1, bias=False), nn.MSELoss())
        >>> batches = [(torch.full((n, 1), x), torch.zeros(n, 1)) for n, x in [(3, 1.0), (1, 3.0)]]
        >>> model.hessian_over(batches).to_dense()
        tensor([[6.]])
        """
        internals.require_names()
        ranks = Ranks(group)
        with ranks.together():
            check_loader(batches)
            return self._hessian_over(batches, False, ranks)

    @progress.read(explain.FOR_MATRIX)
    def get_hessian(
        self, as_type: AsType = "dense", as_file: AsFile = False, diagonal_blocks: bool = False
    ) -> Tensor:
        """The P × P Hessian of the last watched backward.

        Args:
            as_type: ``"sparse"`` gives a coalesced COO tensor, which is made from the dense one.
            as_file: The path of a ``.npy`` file. The matrix is streamed there, so it may be larger
                than memory, and the result is mapped onto that file.
            diagonal_blocks: Compute only each layer's own block, and leave the rest at zero.

        Raises:
            O2Error: As `hessian` does, or if the result or the read does not fit.
        """
        sparse = results.is_sparse(as_type)
        path = results.file_path(as_file, sparse)
        return results.as_matrix(self.hessian(), sparse, path, diagonal_blocks)

    @progress.read(explain.FOR_MATRIX)
    def get_hessian_as_dict(
        self,
        as_type: AsType = "dense",
        diagonal_blocks: bool = False,
        device: torch.device | str | None = None,
    ) -> dict[str, dict[str, Tensor]]:
        """The Hessian's blocks by layer, as ``result[row_layer][column_layer]``.

        A layer has its name in ``module.named_modules()``, and its block covers the parameters that
        it owns directly. The Hessian is that of the last watched backward.

        Args:
            as_type: ``"sparse"`` gives COO tensors. Dense blocks are views of one matrix.
            diagonal_blocks: Compute and store only ``result[layer][layer]``.
            device: Where to put the blocks; by default, on the first parameter's device.

        Raises:
            O2Error: As `get_hessian` does.

        >>> model = O2Model(nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 1)))
        >>> model.watch(model(torch.ones(3)).sum()).backward()
        >>> model.get_hessian_as_dict()["0"]["2"].shape
        torch.Size([8, 3])
        """
        sparse = results.is_sparse(as_type)
        return results.as_dict(self.hessian(), sparse, diagonal_blocks, device)

    @progress.read(explain.FOR_MATRIX)
    def get_hessian_from_input(
        self,
        input: Any,
        target: Any,
        as_type: AsType = "dense",
        as_file: AsFile = False,
        diagonal_blocks: bool = False,
        per_batch: bool = False,
    ) -> Tensor:
        """The P × P Hessian of ``criterion(model(input), target)``, in one call.

        The forward pass runs eagerly and without autocast. The input, the gradients, the buffers,
        the random state and the last watched backward stay as they were.

        Args:
            input: The net's argument. A tuple is several arguments, and a mapping is keywords if
                its keys name several parameters of the net's `forward`.
            target: The criterion's second argument.
            as_type: ``"dense"``, or ``"sparse"`` for a COO tensor.
            as_file: The path of a ``.npy`` file to stream the matrix to, as in `get_hessian`.
            diagonal_blocks: Compute only each layer's own block, and leave the rest at zero.
            per_batch: Save memory by working through the batch in pieces of at most 32 samples.

        Raises:
            O2Error: As `get_hessian` does; if the model has no criterion; or with `per_batch`, if
                samples interact or the model draws random numbers.

        >>> model = O2Model(nn.Linear(1, 1), nn.MSELoss())
        >>> model.get_hessian_from_input(torch.tensor([[2.0]]), torch.zeros(1, 1)).tolist()
        [[8.0, 4.0], [4.0, 2.0]]
        """
        sparse = results.is_sparse(as_type)
        path = results.file_path(as_file, sparse)
        hessian = self._hessian_from(input, target, per_batch)
        return results.as_matrix(hessian, sparse, path, diagonal_blocks)

    @progress.read(explain.FOR_MATRIX)
    def get_hessian_from_input_as_dict(
        self,
        input: Any,
        target: Any,
        as_type: AsType = "dense",
        diagonal_blocks: bool = False,
        device: torch.device | str | None = None,
        per_batch: bool = False,
    ) -> dict[str, dict[str, Tensor]]:
        """The blocks of one batch's Hessian by layer, as ``result[row_layer][column_layer]``.

        Args:
            input: The net's argument or arguments, as in `get_hessian_from_input`.
            target: The criterion's second argument.
            as_type: ``"dense"``, or ``"sparse"`` for COO tensors.
            diagonal_blocks: Compute and store only ``result[layer][layer]``.
            device: Where to put the blocks; by default, on the first parameter's device.
            per_batch: Save memory by working through the batch in pieces of at most 32 samples.

        Raises:
            O2Error: As `get_hessian_from_input` does.
        """
        sparse = results.is_sparse(as_type)
        hessian = self._hessian_from(input, target, per_batch)
        return results.as_dict(hessian, sparse, diagonal_blocks, device)

    @progress.read(explain.FOR_SPECTRUM)
    def get_hessian_eigs_from_input(
        self, input: Any, target: Any, diagonal_blocks: bool = False
    ) -> tuple[Tensor, Tensor]:
        """All eigenpairs of one batch's Hessian, as from `torch.linalg.eigh`.

        `Hessian.eigh` needs far less memory, since it leaves out the null space.

        Args:
            input: The net's argument or arguments, as in `get_hessian_from_input`.
            target: The criterion's second argument.
            diagonal_blocks: Take the blocks between different layers as zero.

        Returns:
            The P eigenvalues in ascending order, and a P × P matrix with a column for each.

        Raises:
            O2Error: As `get_hessian_from_input` and `Hessian.eigh` do.
        """
        return results.as_eigenpairs(self._hessian_from(input, target), diagonal_blocks)

    def enable_o2backprop(self) -> None:
        """Watch losses again after `disable_o2backprop`. A new model watches them."""
        self._watcher.is_on = True

    def disable_o2backprop(self) -> None:
        """Stop watching losses, and drop the last watched backward.

        A training step then costs what it does unwrapped. The reads that make their own forward
        pass still work.
        """
        self._watcher.is_on = False
        self._watcher.clear()

    def enable_progressbar(self) -> None:
        """Show a bar on standard error during every read. At first, only slow reads show one."""
        self._progress = True

    def disable_progressbar(self) -> None:
        """Print nothing during reads, however slow: no bar, and no advice on cheaper reads."""
        self._progress = False

    def clear_cache(self) -> None:
        """Free the activations of the last watched backward, and the memory kept for reuse.

        A `Hessian` has its own copy of the activations, and stays usable.
        """
        self._watcher.clear()
        self._pages.release()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        is_overridden = type(inspect.getattr_static(cls, "forward")) is not signature.NetsSignature
        if is_overridden and cls.__module__ != __name__ and not issubclass(cls, _PlainForward):
            bases = list(cls.__bases__)
            last = max(n for n, base in enumerate(bases) if issubclass(base, O2Model))
            bases.insert(last if bases[last] is O2Model else last + 1, _PlainForward)
            cls.__bases__ = tuple(bases)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "criterion":
            value = bound_loss(value, self._watcher)
        elif name == "module" and "_watcher" in vars(self):
            self._watcher.wrap(value)
            vars(self).pop(signature.CACHE, None)
        elif self._is_the_nets_to_set(name):
            # Kept here, a new head would read back as the net's own, and never run.
            return setattr(self.module, name, value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_the_nets_to_set(name):
            return delattr(self.module, name)
        super().__delattr__(name)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a buffer to the wrapper itself, even under a name that the net has.

        Args:
            name: As for `torch.nn.Module.register_buffer`.
            tensor: Likewise.
            persistent: Likewise.
        """
        with self._claiming(name):
            super().register_buffer(name, tensor, persistent)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Add a parameter to the wrapper itself, even under a name that the net has.

        Args:
            name: As for `torch.nn.Module.register_parameter`.
            param: Likewise.
        """
        with self._claiming(name):
            super().register_parameter(name, param)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        """Add a child to the wrapper itself, even under a name that the net has.

        Args:
            name: As for `torch.nn.Module.add_module`.
            module: Likewise.
        """
        with self._claiming(name):
            super().add_module(name, module)

    @contextmanager
    def _claiming(self, name: str) -> Iterator[None]:
        """Hide the net's attribute of this name, which PyTorch would take for a conflict."""
        before, vars(self)["_claimed"] = self._claimed, name
        try:
            yield
        finally:
            vars(self)["_claimed"] = before

    def __getattr__(self, name: str) -> Any:
        is_shown = self._claimed != _EVERY_NAME and self._is_the_nets(name)
        return getattr(self.module, name) if is_shown else super().__getattr__(name)

    def _is_the_nets(self, name: str) -> bool:
        """Whether `name` is a public attribute of the net, and none of the wrapper's own."""
        if name.startswith("_") or name == "module" or "_watcher" not in vars(self):
            return False
        if name == self._claimed or name in OF_A_LAYER:
            return False
        return not internals.has_own(self, name) and hasattr(self.module, name)

    def _is_the_nets_to_set(self, name: str) -> bool:
        """Whether an assignment goes to the net. Its methods and read-only properties stay."""
        if type(self) is not O2Model or not self._is_the_nets(name):
            return False
        defined = getattr(type(self.module), name, None)
        is_read_only = isinstance(defined, property) and defined.fset is None
        return not (is_read_only or inspect.isroutine(defined))

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """Call a function on each module. It sees the net's attributes only on the net itself.

        Args:
            fn: As for `torch.nn.Module.apply`.
        """
        for child in self.children():
            child.apply(fn)
        with self._claiming(_EVERY_NAME):
            fn(self)
        return self

    def _get_name(self) -> str:
        """A Hugging Face net's own name, by which `Trainer` knows whether to shift the labels."""
        if not hasattr(net := self.module, "save_pretrained"):
            return type(self).__name__
        return type(getattr(net, "get_base_model", lambda: net)()).__name__

    def __repr__(self) -> str:
        return type(self).__name__ + super().__repr__().removeprefix(self._get_name())

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The state as for any module, with the net's keys under ``"module."``.

        Only while Hugging Face's `Trainer` saves it, tied weights are copied for their second name,
        since that format refuses shared tensors.

        Args:
            *args: As for `torch.nn.Module.state_dict`.
            **kwargs: Likewise.
        """
        state = super().state_dict(*args, **kwargs)
        if not (args or kwargs) and _is_saved_by_trainer():
            named = dict(self.named_parameters(remove_duplicate=False))
            for name in (named.keys() - dict(self.named_parameters())) & state.keys():
                state[name] = state[name].clone()
        return state

    def __getstate__(self) -> dict[str, Any]:
        caches = "_pages", signature.CACHE
        return {name: value for name, value in super().__getstate__().items() if name not in caches}

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Cast or move the model, and drop a record that has the old dtype or device."""
        result = super()._apply(*args, **kwargs)
        if self._watcher.enabled:
            try:
                self._watcher.record()
            except O2Error as absence:
                self._watcher.forget(str(absence))
        return result

    @cached_property
    def _pages(self) -> PagePool:
        return PagePool()

    def _budget(self) -> Budget:
        return Budget(self._memory_budget, self._memopt)

    def _own_pass(self) -> OwnPass:
        return OwnPass(self, self.module, self.criterion.function)

    def _hessian_of(
        self, term: Term, layout: Layout, budget: Budget, ranks: Ranks | None = None
    ) -> Hessian:
        # The Hessian follows the model's setting, and keeps the present one if it outlives that.
        model, shown = weakref.ref(self), self._progress

        def shows_progress() -> bool | None:
            return shown if (alive := model()) is None else alive._progress

        ranks = ranks or Ranks()
        return Hessian(Operator([term], layout, budget, shows_progress, ranks, self._pages))

    def _shows_progress(self) -> bool | None:
        return self._progress

    def _hessian_over(self, batches: Iterable[Any], per_batch: bool, ranks: Ranks) -> Hessian:
        own_pass, budget = self._own_pass(), self._budget()
        own_pass.initialise_lazy_layers(batches)
        layout = Layout.of(self.module, own_pass.parameters())
        term = term_over(batches, own_pass, budget, per_batch, ranks)
        return self._hessian_of(term, layout, budget, ranks)

    def _hessian_from(self, input: Any, target: Any, per_batch: bool = False) -> Hessian:
        """The Hessian of one batch: a kept tape, unless the batch may have to be split."""
        internals.require_names()
        batch = Batch.of_input(input, target, local_net(self.module))
        if per_batch or self._memory_budget is not None:
            return self._hessian_over([batch], per_batch, Ranks())
        # The wrapper of the criterion is called too, for the sake of any hooks on it.
        criterion = None if self.criterion.function is None else self.criterion
        own_pass = OwnPass(self, self.module, criterion)
        with own_pass.isolated():
            # A collator's mapping goes to the model's device. Plain arguments stay where they are.
            loss = own_pass.loss(own_pass.predict(batch, move=bool(batch.kwargs)))
            parameters = own_pass.parameters()
            layout = Layout.of(self.module, parameters)
            scaler.mark_scaled(roots := [root_of(loss, self.module, parameters)])
            tape = build_tape(roots, parameters)
        return self._hessian_of(Term(1, tape), layout, self._budget())

    def _ranks(self) -> Ranks:
        """The ranks over which `DistributedDataParallel` averages this model's gradients."""
        if not _is_distributed():
            return Ranks()
        modules = (self._watcher.replicated_by, *self.module.modules())
        wrappers = (module for module in modules if isinstance(module, DistributedDataParallel))
        return Ranks(next((wrapper.process_group for wrapper in wrappers), None))


class _PlainForward(O2Model):
    """Goes before `O2Model` in the bases of each subclass that has a `forward` of its own.

    `torch.compile` can trace ``super().forward(...)`` only if that finds a plain function.
    """

    forward = vars(O2Model)["forward"].function


def _is_saved_by_trainer() -> bool:
    """Whether Hugging Face's `Trainer` has called this code to write a checkpoint."""
    return any(
        frame.f_code.co_name in ("save_model", "_save")
        and frame.f_globals.get("__name__") == "transformers.trainer"
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
