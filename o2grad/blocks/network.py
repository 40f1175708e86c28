"""The sites and steps of one dense read, and rewrites that give the same Hessian for less work."""

from collections.abc import Collection, Iterator, Mapping

from o2grad.backprop.sweep import ActiveInstruction, connect
from o2grad.backprop.tape import Tape
from o2grad.blocks.sites import Site, find_sites
from o2grad.memory.limits import budgeted_limit
from o2grad.operations.batch_norm import BatchNorm
from o2grad.operations.linear import Linear
from o2grad.operations.node_view import Slot
from o2grad.operations.normalise import Standardise
from o2grad.operations.operation import Shape
from o2grad.operations.pointwise import Pointwise
from o2grad.operations.scale import Scale, Shift
from o2grad.operations.shapes import ChangeShape
from o2grad.tuning import tuning


class Network:
    """The sites of `parameters` and the steps between them, which a plan rewrites in place.

    The parameters in `generic` get generic sites only. The given tape stays as it is: `tape` is
    replaced by a longer one for each new slot.
    """

    def __init__(self, tape: Tape, parameters: Collection[int], generic: Collection[int]) -> None:
        self.tape = tape
        sites, self.steps = find_sites(tape, parameters, generic)
        self.sites = [site for site in sites if site.size]
        self.input_sites: list[Site] = []
        """Sites that stand for the term ``δ ȧᵀ`` alone. They are targets, and never sources."""

    def new_slot(self, like: Slot, shape: Shape) -> Slot:
        """A slot for a value of `shape`, with the dtype and device of another."""
        self.tape, slot = self.tape.with_slot(self.tape.types[like]._replace(shape=shape))
        return slot

    def by_output(self) -> dict[Slot, Site]:
        return {site.output: site for site in self.sites}

    def chains(self) -> "Chains":
        return Chains(self.steps, self.tape.roots)

    def replace(self, changes: Mapping[Slot, ActiveInstruction | None]) -> None:
        """Swap the steps whose first output is one of these slots, or drop them for `None`."""
        changed = (changes.get(min(step.writes), step) for step in self.steps)
        self.steps = [step for step in changed if step is not None]


class Chains:
    """Finds the runs of steps in which each value is used only by the next step."""

    def __init__(self, steps: list[ActiveInstruction], roots: Collection[Slot]) -> None:
        self._only_use: dict[Slot, ActiveInstruction | None] = dict.fromkeys(roots)
        """`None` for a value that has several uses, or is a root."""
        for step in steps:
            for slot in step.inputs:
                if slot is not None:
                    self._only_use[slot] = None if slot in self._only_use else step

    def after(self, slot: Slot) -> Iterator[ActiveInstruction]:
        """The steps from `slot` on, for as long as each is the only use of the value before."""
        while step := self._only_use.get(slot):
            yield step
            slot = min(step.writes)


def simplify(network: Network) -> None:
    """Join biases to their weights, fuse batch normalisations, and merge runs of reshapes."""
    # No rewrite changes a step that a later one looks for.
    chains = network.chains()
    _join_biases(network, chains)
    _fuse_batch_norms(network, chains)
    _merge_reshapes(network, chains)


def _join_biases(network: Network, chains: Chains) -> None:
    """Merge the site of a bias that is added in a step of its own into that of its `Linear`.

    `F.linear` adds its bias in that way if its input is not contiguous.
    """
    by_output = network.by_output()
    for site in list(network.sites):
        layer = site.layer
        if site.bias or not isinstance(layer, Linear) or layer.flipped or site.grid.groups > 1:
            continue
        for step in chains.after(site.output):
            if isinstance(step.operation, ChangeShape):
                continue
            shift = by_output.get(min(step.writes))
            fits = shift and shift.grid[:3] == (site.grid.items, 1, site.grid.channels)
            if shift and shift.bias and fits and isinstance(step.operation, Shift):
                stride = shift.bias.strides[0]
                bias = shift.bias._replace(shape=(1, site.channels, 1, 1), strides=(stride,) * 4)
                network.sites[network.sites.index(site)] = site.with_slices(site.weight, bias)
                network.sites.remove(shift)
            break


def _fuse_batch_norms(network: Network, chains: Chains) -> None:
    """Replace each standardisation over the batch, its `Scale` and its gates by a `BatchNorm`.

    The gain and shift get a tiny site, whose responses come out of the fused operation's pull.
    """
    by_output = network.by_output()
    changes: dict[Slot, ActiveInstruction | None] = {}
    room = budgeted_limit(tuning.fused_norm_bytes)
    for step in network.steps:
        standardise = step.operation
        if not (isinstance(standardise, Standardise) and standardise.couples_samples):
            continue
        chain = chains.after(min(step.writes))
        if (second := next(chain, None)) is None or type(scale := second.operation) is not Scale:
            continue
        batch, channels = len(standardise.y), scale.output_shape[1]
        by_channel = (scale.grid.items, scale.grid.groups) == (batch, channels)
        if not by_channel or second.reads != step.writes or scale.curved != standardise.curved:
            continue
        if scale.grid.positions < tuning.fused_norm_least_positions and not _fits_seed_minor(scale):
            continue
        if (room := room - BatchNorm.COPIES * scale.delta.nbytes) < 0:
            break
        merged = [step, second]
        for gate in chain:
            if gate.curved or not isinstance(gate.operation, Pointwise):
                break
            merged.append(gate)
        line = None
        if site := by_output.get(min(second.writes)):
            network.sites[network.sites.index(site)] = tiny = _line_site(network, site)
            line = tiny.output
        fused = BatchNorm(standardise, scale, [gate.operation for gate in merged[2:]])
        changes |= {min(link.writes): None for link in merged}
        changes[min(merged[-1].writes)] = connect(fused, (*step.inputs, line), merged[-1].outputs)
    network.replace(changes)


def _fits_seed_minor(scale: Scale) -> bool:
    """Whether the output is small enough for its chunks to be seed-minor."""
    return (
        scale.delta.is_cpu
        and 2 * tuning.seed_minor_least_seeds * scale.delta.nbytes
        <= budgeted_limit(tuning.chunk_tensor_bytes)
    )


def _line_site(network: Network, site: Site) -> Site:
    """The site of a `BatchNorm`'s line: the gain and shift, applied to one and to zero."""
    shape = (2, site.grid.groups)
    line = site.layer.delta.new_zeros(shape)
    line[0] = 1
    layer = Scale(shape, 1, 2, shape[1:], input=line, delta=line.new_empty(0))
    return Site(layer, network.new_slot(site.output, shape), site.weight, site.bias)


def _merge_reshapes(network: Network, chains: Chains) -> None:
    changes: dict[Slot, ActiveInstruction | None] = {}
    for step in network.steps:
        if not isinstance(step.operation, ChangeShape) or min(step.writes) in changes:
            continue
        end, after = step, step.operation.after
        for later in chains.after(min(step.writes)):
            if not isinstance(later.operation, ChangeShape):
                break
            changes[min(end.writes)], end, after = None, later, later.operation.after
        merged = ChangeShape(step.operation.before, after)
        changes[min(end.writes)] = connect(merged, step.inputs, end.outputs)
    network.replace(changes)
