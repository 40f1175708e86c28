"""Saving and loading a spectrum."""

import io
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.workloads import mlp
from o2grad import O2Error, Spectrum
from tests.helpers.oracle import assert_exact, watched

pytestmark = pytest.mark.cpu

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def spectrum():
    net, x = mlp(6, 5, 3, activation=nn.Tanh), torch.randn(2, 6)
    return watched(net, nn.CrossEntropyLoss(), x, torch.tensor([0, 2]))[0].hessian().eigh()


def dense(spectrum):
    return spectrum.apply(lambda x: x + 1, torch.eye(spectrum.nullity + len(spectrum.values)))


def test_round_trip(spectrum, tmp_path):
    spectrum.save(path := tmp_path / "after épreuve 3")
    loaded = Spectrum.load(str(path))
    assert os.listdir(tmp_path) == [path.name]
    assert (loaded.nullity, loaded.tolerance) == (spectrum.nullity, spectrum.tolerance)
    assert torch.equal(loaded.values, spectrum.values)
    assert_exact(dense(loaded), dense(spectrum), 1e-14)


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_version_opens(version):
    """It holds the spectrum of the matrix in the text file."""
    expected = torch.from_numpy(np.loadtxt(STORED / f"spectrum-v{version}.txt"))
    loaded = Spectrum.load(STORED / f"spectrum-v{version}.npz")
    assert_exact(dense(loaded), expected + torch.eye(len(expected)))


def test_a_failed_save_leaves_the_earlier_file(spectrum, tmp_path, monkeypatch):
    (path := tmp_path / "spectrum.npz").write_bytes(b"earlier")
    for error, seen in ((OSError(28, "No space left"), O2Error), (KeyboardInterrupt(),) * 2):

        def fail(file, error=error, **arrays):
            file.write(b"half")
            raise error

        monkeypatch.setattr(np, "savez", fail)
        with pytest.raises(O2Error if seen is O2Error else KeyboardInterrupt):
            spectrum.save(path)
        assert os.listdir(tmp_path) == [path.name] and path.read_bytes() == b"earlier"


def test_bad_paths(spectrum, tmp_path):
    for call in (spectrum.save, Spectrum.load):
        for path in (tmp_path, tmp_path / "absent" / "file", 3):
            with pytest.raises(O2Error, match=r"Cannot|Expected the path"):
                call(path)


def test_damage_is_refused_or_harmless(spectrum, tmp_path):
    spectrum.save(path := tmp_path / "spectrum.npz")
    whole = path.read_bytes()
    for place in range(0, len(whole), 97):
        path.write_bytes(whole[:place])
        with pytest.raises(O2Error, match="cut off"):
            Spectrum.load(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        try:
            loaded = Spectrum.load(path)
        except O2Error:
            continue
        assert_exact(dense(loaded), dense(spectrum), 1e-14)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    "write",
    [
        pickle.dump,
        torch.save,
        lambda trap, file: np.save(file, np.ones(3)),
        lambda trap, file: np.savez(file, values=np.ones(3)),
        lambda trap, file: np.savez(file, header=np.array(trap, dtype=object)),
    ],
)
def test_foreign_files_are_refused_and_not_executed(write, tmp_path):
    write(Trap(tmp_path / "sprung"), buffer := io.BytesIO())
    (path := tmp_path / "foreign").write_bytes(buffer.getvalue())
    with pytest.raises(O2Error, match=r"foreign.*another kind"):
        Spectrum.load(path)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 3}, "Upgrade"), ({"size": 5}, "sizes disagree")]
)
def test_other_headers(change, message, spectrum, tmp_path):
    spectrum.save(path := tmp_path / "spectrum.npz")
    with np.load(path) as archive:
        arrays = dict(archive)
    np.savez(path, **arrays | {"header": json.dumps(json.loads(str(arrays["header"])) | change)})
    with pytest.raises(O2Error, match=message):
        Spectrum.load(path)
