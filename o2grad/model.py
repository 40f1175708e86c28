"""`O2Model`, the wrapper that makes a network's Hessian readable."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from o2grad import internals
from o2grad.backprop.builder import build_tape
from o2grad.capture import origins, scaler
from o2grad.capture.custom import CustomLayers, checked_layers
from o2grad.capture.forward import own_pass, run_readably
from o2grad.capture.loss import bound_loss, check_loss, watch
from o2grad.capture.record import Watcher
from o2grad.curvature import results
from o2grad.curvature.dataset.keywords import names_arguments, own_loss
from o2grad.curvature.dataset.over import operator_over
from o2grad.curvature.dataset.ranks import Ranks
from o2grad.curvature.hessian import Hessian
from o2grad.curvature.layout import Layout
from o2grad.curvature.operator import Operator, Term
from o2grad.curvature.own_pass import Run, as_pair, map_once, sized
from o2grad.errors import NO_PARAMETER, O2Error
from o2grad.graph.walk import Root
from o2grad.memory import pages
from o2grad.memory.budget import Budget
from o2grad.memory.sizes import parse_bytes
from o2grad.repairs import spectral
from o2grad.state.snapshot import preserved, trainable

AsFile = str | os.PathLike[str] | bool | None


class O2Model(nn.Module):
    """Wraps any module, which stays unchanged as `module`, so that its Hessian can be read.

    `criterion` is any callable that returns the loss. `custom_layers` maps layer classes of your
    own to `O2Module` subclasses, which puts them on the fast path. `memory_budget`, in bytes or as
    ``"2GB"``, bounds what a read allocates besides its result; `memopt` keeps that small.

    >>> model = O2Model(nn.Linear(3, 1), nn.MSELoss())
    >>> model.criterion(model(torch.ones(4, 3)), torch.zeros(4, 1)).backward()
    >>> model.get_hessian()[0]
    tensor([2., 2., 2., 2.])
    """

    # Defaults of the class, which a model pickled without them falls back on.
    _memopt = False
    _memory_budget: int | None = None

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
        if memory_budget is not None:
            self._memory_budget = parse_bytes(memory_budget, "memory_budget")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "criterion":
            value = bound_loss(value, self._watcher)
        elif name == "module" and "_watcher" in vars(self):
            self._watcher.wrap(value)
        super().__setattr__(name, value)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """A cast or a move leaves nothing behind in the old dtype, or on the old device."""
        result = super()._apply(*args, **kwargs)
        if self._watcher.enabled:
            try:
                self._watcher.record()
            except O2Error as absence:
                self._watcher.forget(str(absence))
        return result

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._watcher.enabled:
            return self.module(*args, **kwargs)
        if not torch.is_grad_enabled():
            return origins.note(self.module, self.module(*args, **kwargs), (args, kwargs))
        if _is_distributed():
            self._watcher.replicated_by = internals.running_data_parallel()
        return self._readably(self.module, *args, **kwargs)

    def _readably(self, net: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        output = run_readably(net, self._custom_layers, args, kwargs)
        return origins.note(self.module, output, (args, kwargs))

    def watch(self, loss: Tensor) -> Tensor:
        """Return `loss`, a scalar, with its Hessian readable after its `backward()`."""
        if self._watcher.enabled and torch.is_grad_enabled():
            check_loss(loss)
        return watch(loss, self._watcher) if isinstance(loss, Tensor) else loss

    def hessian(self, loss: Tensor | None = None) -> Hessian:
        """The lazy Hessian of the last watched backward, or of `loss` while its graph is alive."""
        if loss is None:
            record = self._watcher.record()
            roots, parameters = record.roots, record.parameters
        else:
            check_loss(loss)
            with internals.plain_tensors(), torch.inference_mode(False):
                roots, parameters = [Root.of(loss)], trainable(self.module)
                scaler.mark_scaled(roots)
                spectral.note(self.module, parameters, [roots[0].edge[0]])
        layout = self._layout(parameters)
        terms = [Term(1, build_tape(roots, parameters))]
        return Hessian(Operator(terms, layout, self._budget(), bool(self._progress)))

    def hessian_over(self, batches: Iterable[Any], *, group: Any = None) -> Hessian:
        """The lazy Hessian over a loader of ``(inputs, target)``, as if it were one batch.

        Each read goes through the loader again, with the model and the random state of now. With
        a process `group`, each rank passes its shard, and all get the Hessian of the whole.
        """
        ranks = Ranks(group)
        with ranks.together():
            return self._over(batches, self._progress, False, ranks)

    def get_hessian(
        self, as_type: str = "dense", as_file: AsFile = False, diagonal_blocks: bool = False
    ) -> Tensor:
        """The P × P Hessian of the last watched backward, ``"dense"`` or ``"sparse"`` (COO).

        With a path in `as_file` it is streamed to that ``.npy`` file, and then mapped onto it.
        With `diagonal_blocks`, the blocks between different layers are left at zero.
        """
        sparse = results.is_sparse(as_type)
        path = results.file_path(as_file, sparse)
        return results.as_matrix(self.hessian(), sparse, path, diagonal_blocks)

    def get_hessian_as_dict(
        self,
        as_type: str = "dense",
        diagonal_blocks: bool = False,
        device: torch.device | str | None = None,
    ) -> dict[str, dict[str, Tensor]]:
        """The same as ``result[row layer][column layer]``, in both orders."""
        sparse = results.is_sparse(as_type)
        return results.as_dict(self.hessian(), sparse, diagonal_blocks, device)

    def get_hessian_from_input(
        self,
        input: Any,
        target: Any,
        as_type: str = "dense",
        as_file: AsFile = False,
        diagonal_blocks: bool = False,
        per_batch: bool = False,
    ) -> Tensor:
        """Forward, loss and `get_hessian` in one call. A tuple `input` is several arguments.

        Gradients, buffers, the random state and the last watched backward stay as they were.
        `per_batch` works through the batch in pieces, and raises if its samples interact.
        """
        sparse = results.is_sparse(as_type)
        path = results.file_path(as_file, sparse)
        hessian = self._hessian_from(input, target, per_batch)
        return results.as_matrix(hessian, sparse, path, diagonal_blocks)

    def get_hessian_from_input_as_dict(
        self,
        input: Any,
        target: Any,
        as_type: str = "dense",
        diagonal_blocks: bool = False,
        device: torch.device | str | None = None,
        per_batch: bool = False,
    ) -> dict[str, dict[str, Tensor]]:
        """`get_hessian_from_input`, with the result of `get_hessian_as_dict`."""
        sparse = results.is_sparse(as_type)
        hessian = self._hessian_from(input, target, per_batch)
        return results.as_dict(hessian, sparse, diagonal_blocks, device)

    def get_hessian_eigs_from_input(
        self, input: Any, target: Any, diagonal_blocks: bool = False
    ) -> tuple[Tensor, Tensor]:
        """All P eigenvalues, ascending, and the P × P eigenvectors, as from `torch.linalg.eigh`."""
        return results.as_eigenpairs(self._hessian_from(input, target), diagonal_blocks)

    def enable_o2backprop(self) -> None:
        """Watch losses, as a new model does."""
        self._watcher.enabled = True

    def disable_o2backprop(self) -> None:
        """Stop watching and drop the last record. A step then costs what it does unwrapped."""
        self._watcher.enabled = False
        self._watcher.clear()

    def enable_progressbar(self) -> None:
        self._progress = True

    def disable_progressbar(self) -> None:
        self._progress = False

    def clear_cache(self) -> None:
        """Free the activations of the last watched backward. A `Hessian` keeps its own."""
        self._watcher.clear()
        pages.release()

    def _layout(self, parameters: dict[str, Tensor]) -> Layout:
        if not parameters:
            raise O2Error(NO_PARAMETER)
        return Layout.of(self.module, parameters)

    def _budget(self) -> Budget:
        return Budget(self._memory_budget, self._memopt)

    def _over(
        self, batches: Iterable[Any], progress: bool | None, per_batch: bool, ranks: Ranks
    ) -> Hessian:
        run = sized(self._as_run(), batches)
        layout = self._layout(run.parameters)
        with own_pass(self.module):
            return Hessian(
                operator_over(batches, run, layout, self._budget(), progress, per_batch, ranks)
            )

    def _as_run(self) -> Run:
        criterion = own_loss if self.criterion.function is None else self.criterion.function
        return Run(self._local(), self._run, criterion, trainable(self.module))

    def _as_batch(self, input: Any, target: Any) -> tuple[Any, Any]:
        spread = type(input) is tuple or names_arguments(input, self._local())
        return as_pair((input if spread else (input,), target), self._local())

    def _hessian_from(self, input: Any, target: Any, per_batch: bool = False) -> Hessian:
        by_name = names_arguments(input, self._local())
        if per_batch or by_name or self._memory_budget is not None:
            batch = self._as_batch(input, target)
            return self._over([batch], bool(self._progress), per_batch, Ranks())
        arguments = list(input) if type(input) is tuple else [input]
        with ExitStack() as stack:
            for context in (self._watching(), torch.inference_mode(False), torch.enable_grad()):
                stack.enter_context(context)
            stack.enter_context(own_pass(self.module))
            stack.enter_context(preserved(self.module))
            arguments, target = map_once(_copy, (arguments, target))
            return self.hessian(self.criterion(self._run(*arguments), target))

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._watching(), own_pass(self.module):
            if (local := self._local()) is self.module:
                return self(*args, **kwargs)
            return self._readably(local, *args, **kwargs)

    def _local(self) -> nn.Module:
        """The net without a wrapper whose forward would wait for other ranks."""
        net = self.module
        return net.module if isinstance(net, DistributedDataParallel) else net

    def _ranks(self) -> Ranks:
        """The ranks over which this model's gradients are averaged."""
        if not _is_distributed():
            return Ranks()
        modules = (self._watcher.replicated_by, *self.module.modules())
        wrappers = (module for module in modules if isinstance(module, DistributedDataParallel))
        return Ranks(next((wrapper.process_group for wrapper in wrappers), None))

    @contextmanager
    def _watching(self) -> Iterator[None]:
        enabled, self._watcher.enabled = self._watcher.enabled, True
        try:
            yield
        finally:
            self._watcher.enabled = enabled


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
