"""The data loaders, on files and a server that the tests make."""

import bz2
import gzip
import hashlib
import http.server
import struct
import threading
from functools import partial

import numpy as np
import pytest
import torch

from experiments import data
from experiments.files import Remote
from o2grad import O2Error

pytestmark = pytest.mark.cpu

PIXELS = np.random.default_rng(0).integers(256, size=(12, 28, 28), dtype=np.uint8)
LABELS = np.arange(12, dtype=np.uint8) % 10


def libsvm(rows):
    lines = (
        f"{label + 1} " + "".join(f"{i}:{x / 127.5 - 1:.6f} " for i, x in enumerate(image.flat, 1))
        for label, image in zip(LABELS[rows], PIXELS[rows, :16, :16], strict=True)
    )
    return "".join(line + "\n" for line in lines).encode()


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


SPLITS = [slice(8), slice(8, None)]
CONTENTS = {
    "usps": [libsvm(rows) for rows in SPLITS],
    "fashion-mnist": [idx(array[rows]) for rows in SPLITS for array in (PIXELS, LABELS)],
}


def write(folder, name, pack=True, suffix=True):
    folder.mkdir(exist_ok=True)
    paths = []
    for remote, contents in zip(data.REMOTES[name], CONTENTS[name], strict=True):
        paths.append(folder / (remote.name if suffix else remote.name.rpartition(".")[0]))
        packed = bz2.compress(contents) if name == "usps" else gzip.compress(contents, mtime=0)
        paths[-1].write_bytes(packed if pack else contents)
    return paths


def assert_loaded(loaded, name):
    images = torch.tensor(PIXELS[:, None] / 255, dtype=torch.float32)
    if name == "usps":
        images = images[..., :16, :16]
    else:
        images = torch.nn.functional.interpolate(images, 16, mode="bilinear", antialias=True)
    expected = (images - images[:8].mean()) / images[:8].std()
    for split, rows in zip(loaded, SPLITS, strict=True):
        torch.testing.assert_close(split.images, expected[rows])
        assert split.labels.tolist() == LABELS[rows].tolist()


@pytest.fixture(autouse=True)
def mirror(tmp_path_factory, monkeypatch):
    """The folder of a local server, which stands in for the data sets' homes."""
    folder = tmp_path_factory.mktemp("mirror")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(data, "URLS", dict.fromkeys(data.URLS, url))
        yield folder
        server.shutdown()


@pytest.mark.parametrize("suffix", [True, False])
@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("name", CONTENTS)
def test_compressed_or_not_whatever_the_name(tmp_path, name, pack, suffix):
    write(tmp_path / name if suffix else tmp_path, name, pack, suffix)
    assert_loaded(data.load(name, tmp_path), name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_as_windows_saves_it(tmp_path, encoding):
    for path in write(tmp_path, "usps", pack=False, suffix=False):
        path.write_text(path.read_text() + "\n", encoding, newline="\r\n")
    assert_loaded(data.load("usps", tmp_path), "usps")


def test_usps_as_arrays(tmp_path):
    x, y = PIXELS[:, :16, :16], LABELS
    np.savez(tmp_path / "usps.npz", x_train=x[:8], y_train=y[:8], x_test=x[8:], y_test=y[8:])
    assert_loaded(data.load("usps", tmp_path), "usps")
    np.savez(tmp_path / "usps.npz", x_train=x[:8])
    with pytest.raises(O2Error, match=r"usps\.npz is damaged"):
        data.load("usps", tmp_path)


DAMAGE = {
    "cut": lambda contents: contents[:-20],
    "empty": lambda contents: b"",
    "a web page": lambda contents: b"<html>Not found</html>\n",
    "overwritten": lambda contents: contents[:4] + b"\xff" * 9 + contents[13:],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("name", CONTENTS)
def test_a_damaged_file_is_named(tmp_path, name, pack, damage):
    path = write(tmp_path, name, pack)[-1]
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    with pytest.raises(O2Error, match=f"{path.name} is damaged"):
        data.load(name, tmp_path)


@pytest.mark.parametrize(("old", "new"), [(b"1 1:", b"0 1:"), (b" 2:", b" 2:7")])
def test_values_out_of_range(tmp_path, old, new):
    write(tmp_path, "usps")[0].write_bytes(CONTENTS["usps"][0].replace(old, new, 1))
    with pytest.raises(O2Error, match=r"usps\.bz2 is damaged"):
        data.load("usps", tmp_path)


@pytest.mark.parametrize("name", CONTENTS)
def test_downloads_once_and_only_with_the_right_checksum(tmp_path, name, mirror, monkeypatch):
    with pytest.raises(O2Error, match=r"Cannot download .* 404"):
        data.load(name, tmp_path)
    served = write(mirror, name)
    with pytest.raises(O2Error, match=f"{served[0].name} is damaged: its MD5"):
        data.load(name, tmp_path)
    assert not list(tmp_path.iterdir())
    remotes = [Remote(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in served]
    monkeypatch.setitem(data.REMOTES, name, remotes)
    assert_loaded(data.load(name, tmp_path), name)
    for path in served:
        path.unlink()
    assert_loaded(data.load(name, tmp_path), name)


def test_a_mirror_that_is_a_folder(tmp_path, mirror, monkeypatch):
    served = write(mirror, "usps")
    remotes = [Remote(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in served]
    monkeypatch.setitem(data.REMOTES, "usps", remotes)
    with pytest.raises(O2Error, match="Cannot download"):
        data.load("usps", tmp_path, (mirror / "absent").as_uri())
    assert_loaded(data.load("usps", tmp_path, mirror.as_uri()), "usps")


@pytest.mark.parametrize("given", ["", "FashionMNIST", "FashionMNIST/raw"])
def test_torchvisions_layout(tmp_path, given):
    (tmp_path / "FashionMNIST").mkdir()
    write(tmp_path / "FashionMNIST" / "raw", "fashion-mnist")
    assert_loaded(data.load("fashion-mnist", tmp_path / given), "fashion-mnist")


@pytest.mark.parametrize(
    ("start", "count", "is_fashion"),
    [("9211614657", 10_000, True), ("7210414959", 12, False), ("0123456789", 10_000, False)],
)
def test_relatives_with_the_same_file_names_are_refused(tmp_path, start, count, is_fashion):
    *_, images, labels = write(tmp_path, "fashion-mnist")
    images.write_bytes(idx(np.zeros((count, 2, 2), np.uint8)))
    labels.write_bytes(idx(np.resize(np.array([*map(int, start)], np.uint8), count)))
    if is_fashion:
        assert len(data.load("fashion-mnist", tmp_path).test.labels) == count
    else:
        with pytest.raises(O2Error, match="may be from MNIST"):
            data.load("fashion-mnist", tmp_path)


def test_digits_need_no_files(tmp_path):
    train, test = data.load("digits", tmp_path / "absent")
    assert train.images.shape == (1438, 1, 16, 16) and len(test.labels) == 359
    assert [x.item() for x in torch.std_mean(train.images)] == pytest.approx([1, 0], abs=1e-5)
