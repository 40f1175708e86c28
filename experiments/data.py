"""The data sets, as 16 × 16 images standardised by the training set's mean and deviation."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from experiments import files, formats
from experiments.files import Remote
from experiments.formats import SIDE, LabelledImages
from o2grad import O2Error

NAMES = ("digits", "usps", "fashion-mnist")
URLS = {
    "usps": "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass/",
    "fashion-mnist": "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
}
REMOTES = {
    "usps": [
        Remote("usps.bz2", "ec16c51db3855ca6c91edd34d0e9b197"),
        Remote("usps.t.bz2", "8ea070ee2aca1ac39742fdd1ef5ed118"),
    ],
    "fashion-mnist": [
        Remote("train-images-idx3-ubyte.gz", "8d4fb7e6c68d591d4c3dfef9ec88bf0d"),
        Remote("train-labels-idx1-ubyte.gz", "25c81989df183df01b3e8a0aad5dffbe"),
        Remote("t10k-images-idx3-ubyte.gz", "bef4ecab320f06d8554ea6380940ec79"),
        Remote("t10k-labels-idx1-ubyte.gz", "bb300cfdad3c16e7a12a480ee83cd310"),
    ],
}
# MNIST and its other relatives have the same names, format and sizes. So a split of that size must
# start with Fashion-MNIST's labels, and no split with MNIST's.
_FASHION_STARTS = {60_000: [9, 0, 0, 3, 0, 2, 7, 2, 5, 5], 10_000: [9, 2, 1, 1, 6, 1, 4, 6, 5, 7]}
_MNIST_STARTS = ([5, 0, 4, 1, 9, 2, 1, 3, 1, 4], [7, 2, 1, 0, 4, 1, 4, 9, 5, 9])


class Split(NamedTuple):
    """N × 1 × 16 × 16 images, and the class of each."""

    images: Tensor
    labels: Tensor


class Data(NamedTuple):
    train: Split
    test: Split


def load(name: str, folder: Path, mirror: str | None = None) -> Data:
    """The data set `name`, from the files in `folder` or in its subfolder for that data set.

    Absent files are downloaded from `mirror`, or else from the data set's own site.
    """
    pairs = _digits() if name == "digits" else _stored(name, folder, mirror or URLS[name])
    train, test = (Split(_resized(images), torch.from_numpy(labels)) for images, labels in pairs)
    deviation, mean = torch.std_mean(train.images)
    return Data(*(Split((images - mean) / deviation, labels) for images, labels in (train, test)))


def _stored(name: str, folder: Path, url: str) -> list[LabelledImages]:
    """The training and the test split of a data set that comes in files."""
    folders = [folder / name, folder]
    if name == "fashion-mnist":  # As torchvision stores it, seen from its root or from below that.
        folders = [folder / name, folder / "FashionMNIST" / "raw", folder, folder / "raw"]
    found = {remote: files.find(folders, remote) for remote in REMOTES[name]}
    if name == "usps" and not all(found.values()):
        for archive in (place / "usps.npz" for place in folders):
            if archive.is_file():
                return [formats.npz(archive, split) for split in ("train", "test")]
    paths = [path or files.download(url, remote, folder) for remote, path in found.items()]
    if name == "usps":
        return [formats.libsvm(path) for path in paths]
    return [_fashion(*paths[:2]), _fashion(*paths[2:])]


def _fashion(images: Path, labels: Path) -> LabelledImages:
    pixels, classes = formats.idx_pair(images, labels)
    start = classes[:10].tolist()
    if start in _MNIST_STARTS or start != _FASHION_STARTS.get(len(classes), start):
        raise O2Error(
            f"{labels} does not have Fashion-MNIST's labels. It may be from MNIST, whose files "
            "have the same names. Pass another --data-dir; an empty one is filled by a download."
        )
    return pixels, classes


def _digits() -> list[LabelledImages]:
    """scikit-learn's digits, with each fifth image in the test split."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, labels = (digits.images / 16).astype(np.float32), digits.target.astype(np.int64)
    test = np.arange(len(labels)) % 5 == 4
    return [(images[part], labels[part]) for part in (~test, test)]


def _resized(images: np.ndarray) -> Tensor:
    batch = torch.from_numpy(images).unsqueeze(1)
    if batch.shape[2:] == (SIDE, SIDE):
        return batch
    return functional.interpolate(batch, (SIDE, SIDE), mode="bilinear", antialias=True)
