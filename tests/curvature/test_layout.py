import copy

from torch import nn

from o2grad.curvature.layout import Layout
from o2grad.state.snapshot import trainable


def test_a_layout_knows_its_parameters():
    net = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 3), nn.Linear(3, 1))
    net[0].bias.requires_grad_(False)
    layout = Layout.of(net, trainable(net))

    expected = [p for p in net.parameters() if p.requires_grad]
    assert list(map(id, layout.parameters)) == list(map(id, expected))
    selected = layout.select(["2.bias", "0"]).parameters
    assert list(map(id, selected)) == [id(net[0].weight), id(net[2].bias)]


def test_copies_of_a_net_have_equal_layouts():
    net = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    twin = copy.deepcopy(net)
    assert Layout.of(net, trainable(net)) == Layout.of(twin, trainable(twin))
