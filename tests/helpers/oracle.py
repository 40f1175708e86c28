"""The independent reference for every test: a float64 loop of double backwards."""

from contextlib import contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from o2grad import O2Model


def flat(tensors, parameters):
    parts = zip(tensors, parameters, strict=True)
    return torch.cat(
        [(torch.zeros_like(p) if t is None else t.to_dense()).flatten() for t, p in parts]
    )


@contextmanager
def without_cudnn():
    """For a reference, since cuDNN's RNNs have no second derivative."""
    previous, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = previous


def loop_hessian(compute_loss, net):
    """The Hessian of `compute_loss()` by the net's trainable parameters. The random state stays."""
    parameters = [p for p in net.parameters() if p.requires_grad]
    with (
        torch.random.fork_rng(devices=range(min(torch.cuda.device_count(), 1))),
        sdpa_kernel(SDPBackend.MATH),
        without_cudnn(),
    ):
        loss = compute_loss()
    gradient = flat(
        torch.autograd.grad(loss, parameters, create_graph=True, allow_unused=True), parameters
    )
    rows = [
        flat(
            torch.autograd.grad(entry, parameters, retain_graph=True, allow_unused=True), parameters
        )
        for entry in gradient
    ]
    return torch.stack(rows)


def assert_exact(actual, expected, tolerance=1e-10):
    assert actual.shape == expected.shape
    scale = expected.abs().max()
    assert scale > 0, "a zero reference would prove nothing"
    assert (actual - expected).abs().max() <= tolerance * scale


def watched(net, criterion, inputs, target, **options):
    """A model just after its watched backward, and the reference for it."""
    inputs = inputs if isinstance(inputs, tuple) else (inputs,)
    expected = loop_hessian(lambda: criterion(net(*inputs), target), net)
    model = O2Model(net, criterion, **options)
    model.criterion(model(*inputs), target).backward()
    return model, expected


def assert_every_read_exact(model, expected):
    """The three separate routes: tiles, the diagonal, and products."""
    hessian = model.hessian()
    assert_exact(hessian.to_dense(out=torch.full_like(expected, torch.nan)), expected)
    assert (hessian.diagonal() - expected.diagonal()).abs().max() <= 1e-10 * expected.abs().max()
    vectors = torch.randn(len(expected), 3)
    assert_exact(hessian @ vectors, expected @ vectors)


def paths(model):
    """Each layer's path, from `explain`."""
    lines = model.hessian().explain().splitlines()
    start, stop = lines[0].index("path"), lines[0].index("seeds")
    return {line.split()[0]: line[start:stop].strip() for line in lines[1:-2]}


def assert_spectrum_exact(hessian, expected, scale=None):
    """Every read that goes through the factorisation, against the dense matrix."""
    size, identity = len(expected), torch.eye(len(expected))
    values = torch.linalg.eigvalsh(expected)
    scale = scale or values.abs().max().item()
    assert scale > 0, "a zero reference would prove nothing"

    def close(actual, wanted, unit=scale):
        torch.testing.assert_close(actual, wanted, rtol=0, atol=1e-10 * unit)

    close(hessian.eigvalsh(), values)
    spectrum = hessian.eigh()
    vectors = spectrum.vectors
    close(vectors * spectrum.values @ vectors.T, expected)
    close(vectors.T @ vectors, torch.eye(size - spectrum.nullity), 1)
    assert (values.abs() < 1e-16 * scale).sum() <= spectrum.nullity
    assert (values.abs() < 1e-13 * scale).sum() >= spectrum.nullity

    damping = 0.1 * scale - min(values[0].item(), 0)
    inverse = torch.linalg.inv(expected + damping * identity)
    close(hessian.solve(identity, damping), inverse, 1 / scale)
    close(spectrum.diagonal(lambda x: 1 / (x + damping)), inverse.diagonal(), 1 / scale)
    for shift in (damping, -0.0123 * scale):
        sign, total = torch.linalg.slogdet(expected + shift * identity)
        assert hessian.slogdet(shift).sign == sign
        close(hessian.slogdet(shift).logabsdet, total, 100)


def assert_matches_differences(hessian, compute_loss, net, step=1e-6, count=3):
    """Against central differences of autograd's gradient, along `count` random directions.

    Each pass starts from the same buffers and from ``manual_seed(0)``.
    """
    parameters = [p for p in net.parameters() if p.requires_grad]
    state = {name: tensor.clone() for name, tensor in net.state_dict().items()}

    def gradient(offset):
        with torch.no_grad():
            for p, part in zip(
                parameters, offset.split([p.numel() for p in parameters]), strict=True
            ):
                p += part.view(p.shape)
        torch.manual_seed(0)
        found = flat(torch.autograd.grad(compute_loss(), parameters, allow_unused=True), parameters)
        net.load_state_dict(state)
        return found

    directions = torch.randn(count, len(hessian))
    differences = [(gradient(step * v) - gradient(-step * v)) / (2 * step) for v in directions]
    assert_exact(directions @ hessian, torch.stack(differences), 1e-7)
