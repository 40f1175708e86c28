"""What o2grad assumes about PyTorch's private names. A failure here means that one has changed."""

import re
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import torch
from torch.autograd.graph import save_on_cpu
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import o2grad
from o2grad import internals
from tests.helpers import zoo

pytestmark = pytest.mark.cpu


@pytest.fixture
def x():
    return torch.randn(2, 3, requires_grad=True)


def test_output_types(x):
    kinds = internals.output_types(x.split(2, 1)[0].grad_fn)
    assert kinds == [((2, 2), x.dtype, x.device), ((2, 1), x.dtype, x.device)]


def test_saved_axes_keep_their_sign(x):
    assert internals.saved(x.sum((-1, 0)).grad_fn, "dim") == (-1, 0)


def test_saved_slots_can_be_rehooked(x):
    y = x.exp()
    ((slot, value),) = internals.saved_tensors(y.grad_fn)
    assert torch.equal(value, y)
    assert slot.data.grad_fn is None
    slot.register_hooks(lambda tensor: "packed", lambda packed: torch.full((2, 3), 5.0))
    assert slot.data == "packed"
    assert torch.autograd.grad(y.sum(), x)[0].unique() == 5


def test_saved_slots_do_not_unpack_foreign_hooks(x):
    with save_on_cpu():
        y = x.exp()
    assert [value for _, value in internals.saved_tensors(y.grad_fn)] == [None]


def test_versions_and_views(x):
    view = (base := x.detach().clone())[0]
    assert internals.view_base(view) is base
    view.add_(1)
    assert internals.version(base) == 1
    internals.set_version(base, 7)
    assert internals.version(view) == 7


def test_tensors_sharing():
    tensor = torch.ones(3)
    assert internals.tensors_sharing(tensor.untyped_storage()) == 1
    others = [tensor[1:], tensor.numpy()]
    assert internals.tensors_sharing(tensor.untyped_storage()) == 1 + len(others)


def test_a_checkpoint_counts_and_frees_its_tensors(x):
    h = x + 1
    storage = StorageWeakRef(h.untyped_storage())
    y = checkpoint(lambda h: h.exp().exp(), h, use_reentrant=False)
    del h
    (frame,) = internals.checkpoint_frames(y.grad_fn)
    assert internals.checkpoint_size(frame) == 2 and not storage.expired()
    internals.free_checkpoint(frame)
    assert storage.expired()


def test_plain_tensors():
    class Loud(torch.Tensor):
        pass

    loud = torch.ones(1).as_subclass(Loud)
    with internals.plain_tensors():
        assert type(loud + 1) is torch.Tensor


def test_run_node_skips_hooks(x):
    y = x.sin()
    y.register_hook(lambda gradient: 0 * gradient)
    y.grad_fn.register_hook(lambda inputs, outputs: (0 * inputs[0],))
    assert torch.equal(internals.run_node(y.grad_fn, [torch.ones(2, 3)])[0], x.cos())


@pytest.mark.skipif(not internals.has_onednn_matmul(), reason="this build has no oneDNN")
def test_onednn_matmul():
    left, right = torch.randn(7, 5), torch.randn(5, 9)
    for operand in (right, right.T.contiguous().T):
        product = internals.onednn_matmul(left.float(), operand.float())
        torch.testing.assert_close(product, (left @ right).float())


def test_node_numbers(x):
    first = internals.sequence_number()
    node = x.sin().grad_fn
    assert internals.sequence_number(node) == first == internals.sequence_number() - 1
    assert internals.sequence_number(node.next_functions[0][0]) > 2**62


def test_gradients_are_fitted(x):
    node = x.float().split(2, 1)[0].grad_fn
    fitted = internals.fit_gradient(torch.ones(4, 2, 5), node, 1)
    assert internals.output_count(node) == 2
    torch.testing.assert_close(fitted, torch.full((2, 1), 20.0).float())


@pytest.mark.parametrize("retain", [False, True])
def test_a_backward_of_ones_own(x, retain):
    node, seen = x.sin().grad_fn, []

    def run():
        return internals.run_node(node, [torch.ones(2, 3)])[0]

    def hook(_):
        seen.extend([internals.in_backward(), internals.backward_keeps_graph(), run()])
        seen.append(internals.in_own_backward(run, x.device))

    (y := (other := torch.ones((), requires_grad=True)).exp()).register_hook(hook)
    torch.autograd.grad(y, other, retain_graph=retain)
    assert seen[:3] == [True, retain, None]
    assert torch.equal(seen[3], x.cos())
    assert not internals.in_backward()


def test_a_parameters_hooks(x):
    with x.register_hook(abs), x.register_post_accumulate_grad_hook(id):
        assert [*internals.tensor_hooks(x).values()] == [abs]
        assert [*internals.accumulation_hooks(x).values()] == [id]
    assert not internals.tensor_hooks(x) and not internals.accumulation_hooks(x)


def test_pack_hook():
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.abs):
        assert internals.pack_hook() is torch.neg
    assert not internals.pack_hook()


def test_is_transformed(x):
    assert not internals.is_transformed()
    assert torch.vmap(lambda row: row * internals.is_transformed())(x).all()
    with torch.autograd.forward_ad.dual_level():
        assert internals.is_transformed()


def test_operators_describe_themselves(x):
    aten = torch.ops.aten
    assert internals.describe(aten.t.default).only_views
    assert internals.describe(aten.empty_like.default).blank
    assert internals.describe(aten.mm.default).flops((x, x.T), {}, x @ x.T) == 24
    bernoulli = internals.describe(aten.bernoulli_.float)
    assert (bernoulli.random, bernoulli.allocates) == (True, False)
    assert internals.describe(aten.add.out).written("ab", {"out": "c"}) == ["c"]
    assert internals.describe(aten.native_batch_norm.default).written("xwbmv", {}) == ["m", "v"]
    assert not internals.describe(torch.ops.prims.sin.default).replayable


def test_an_alias_made_in_a_mode_keeps_the_version_counter_without_the_memory():
    class Mode(internals.OperatorMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            aliases.append(internals.alias(args[0]))
            return func(*args)

    tensor, aliases = torch.ones(3), []
    with Mode():
        assert internals.mode_is_on(Mode)
        tensor.sin()
        internals.set_memory(aliases[0], None)
    tensor.add_(1)
    assert [(alias.numel(), internals.version(alias)) for alias in aliases] == [(0, 1)]
    assert not internals.mode_is_on(Mode)


def test_bare_operators(x):
    with torch.autocast("cpu"), internals.bare_operators():
        assert (x.float() @ x.float().T).dtype == torch.float32


def test_own_memory(x):
    assert internals.has_own_memory(x[0])
    assert not internals.has_own_memory(x.to_sparse())
    assert not internals.has_own_memory(torch.nested.as_nested_tensor([x], layout=torch.jagged))


def test_private_names_stay_in_one_package():
    private = re.compile(
        r"torch(\.\w+)*\._[a-zA-Z]|\._(saved|raw_saved|version|base|input_metadata)\b"
    )
    files = Path(o2grad.__file__).parent.rglob("*.py")
    assert {file.parent.name for file in files if private.search(file.read_text())} == {"internals"}


def test_pytree_containers():
    assert internals.pytree_items(deque([1, 2], maxlen=3)) == [1, 2]
    assert internals.pytree_items({1, 2}) is None
    assert internals.pytree_with_items(deque([1, 2], maxlen=3), [3, 4]) == deque([3, 4])


def test_saved_values(x):
    y = x.exp()
    assert [value.tolist() for value in internals.saved_values(y.grad_fn)] == [y.tolist()]
    assert len(internals.saved_values(x[torch.tensor([0])].grad_fn)) == 1


def test_running_node(x):
    y, seen = x.exp(), []
    y.grad_fn.register_hook(lambda *_: seen.append(internals.running_node()))
    y.sum().backward()
    assert seen == [y.grad_fn]


def test_function_transforms(x):
    seen = [internals.has_function_transform()]
    torch.vmap(lambda row: seen.append(internals.has_function_transform()) or row)(x)
    with torch.autograd.forward_ad.dual_level():
        seen.append(internals.has_function_transform())
    assert seen == [False, True, True]


@pytest.mark.filterwarnings("ignore")  # The compiler's own.
def test_compiled_modules():
    layer = torch.nn.Linear(2, 2)
    compiled = torch.compile(layer, backend="eager")
    assert internals.is_compiled(compiled) and not internals.is_compiled(layer)
    assert internals.before_compiling(compiled) is internals.before_compiling(layer) is layer
    layer.compile(backend="eager")
    assert internals.is_compiled(layer)


@pytest.mark.parametrize("owner", [torch.nn.utils, torch.nn.utils.parametrizations])
def test_power_iteration(owner):
    net = torch.nn.Sequential(owner.spectral_norm(torch.nn.Linear(2, 3), "weight", 7, dim=1))
    bias, weight = dict(net.named_parameters())
    assert internals.power_iteration(net, bias) is None
    assert internals.power_iteration(net, weight) == (7, 1)
    assert internals.power_iteration(net.eval(), weight) == (0, 1)


def test_a_scalers_factor(x):
    scaler = torch.amp.GradScaler("cpu")
    factor = internals.saved(scaler.scale(x.sum()).grad_fn, "other")
    assert internals.scale_of(scaler) is factor


def test_tensor_slots():
    norm = torch.nn.BatchNorm1d(2)
    parameters, buffers = internals.tensor_tables(norm)
    assert parameters["weight"] is norm.weight and buffers["running_var"] is norm.running_var
    assert isinstance(norm, internals.ChannelNorm)


def test_hearing_of_differentiable_backwards(x):
    y, heard, engine = x.exp().sum(), [], torch.autograd._engine_run_backward
    with internals.BackwardListener(lambda nodes: heard.extend(nodes)):
        torch.autograd.grad(y, x, retain_graph=True)
        torch.autograd.grad(y, x, create_graph=True)
    torch.autograd.grad(y, x, create_graph=True)
    assert heard == [y.grad_fn] and torch.autograd._engine_run_backward is engine


def test_once_differentiable(x):
    nodes = [function.apply(x).grad_fn for function in (zoo._CubeOnce, zoo._CubeWithStaleFactor)]
    assert [*map(internals.is_once_differentiable, [*nodes, x.exp().grad_fn])] == [1, 0, 0]
    assert internals.function_class(nodes[0]) is zoo._CubeOnce
    assert internals.function_class(x.exp().grad_fn) is None


def test_forward_mode_is_told_from_other_transforms(x):
    seen = []

    def note(value):
        seen.append(internals.in_forward_mode())
        return value.sum()

    torch.func.grad(note)(x)
    with torch.autograd.forward_ad.dual_level():
        note(x)
    assert seen == [False, True]


def test_sparse_indices_keep_their_order_and_repeats():
    indices = torch.tensor([[2, 0, 2]])
    sparse = torch.sparse_coo_tensor(indices, torch.ones(3), check_invariants=True)
    assert internals.sparse_indices(sparse).equal(indices)


def test_unpack_hooks(x):
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.abs):
        y = x.exp()
    assert internals.unpack_hooks(y.grad_fn) == [torch.abs]
    assert internals.unpack_hooks(x.exp().grad_fn) == []


def test_lost_tensors(x):
    whole, overwritten, freed, indexed = x.exp(), x.exp(), x.exp(), x[torch.tensor([0])]
    nodes = [tensor.grad_fn for tensor in (whole, overwritten, freed, indexed)]
    overwritten.detach().zero_()
    (freed.sum() + indexed.sum()).backward()
    assert [*map(internals.lost_tensors, nodes)] == [None, "overwritten", "freed", "freed"]


def test_pre_hooks():
    layer, seen = torch.nn.Identity(), []
    internals.pre_hooks(layer)[id(seen)] = lambda module, arguments: seen.extend(arguments)
    assert [layer(3)] == seen


def test_structure():
    net = torch.nn.Sequential(torch.nn.Linear(2, 2))
    before = internals.Structure(list(net.modules()))
    assert before.is_current()
    net[0].bias = torch.nn.Parameter(net[0].bias.data)
    assert not before.is_current()


def test_the_places_of_the_backends_switches():
    assert len(internals.recurrent_kernels()) == 4
    assert [getattr(*place)() for place in internals.tf32_getters()] == [True, True]


def test_recompute_within(x):
    entered = []

    def function(x):
        internals.recompute_within(lambda: entered.append(1) or torch.enable_grad())
        with save_on_cpu():
            internals.recompute_within(pytest.fail)
        return x.exp()

    y = checkpoint(function, x, use_reentrant=False)
    assert not entered
    y.sum().backward()
    assert entered == [1]


@pytest.mark.parametrize("fails", [False, True])
def test_until_backward_ends(x, fails):
    events, block = [], ExitStack()
    block.callback(events.append, "left")
    y = x.exp()
    y.register_hook(lambda _: internals.until_backward_ends(block))
    x.register_hook(lambda g: events.append("within") or g + 1 / (not fails))
    with suppress(ZeroDivisionError):
        y.sum().backward()
    assert events == ["within", "left"]
