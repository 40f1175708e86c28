"""The file formats of the data sets. Images come out as N × height × width, from 0 to 1."""

import codecs
import io
import math
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from experiments.files import damaged, read

LabelledImages = tuple[NDArray[np.float32], NDArray[np.int64]]
SIDE = 16


def libsvm(path: Path) -> LabelledImages:
    """USPS as LIBSVM has it: labels from 1 to 10, and 256 values from −1 to 1."""
    from sklearn.datasets import load_svmlight_file

    data = read(path)
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig").replace("\r", "\n")
        file = io.BytesIO(text.encode())
        values, labels = load_svmlight_file(file, n_features=SIDE**2, zero_based=False)
    except (ValueError, OverflowError) as error:
        raise damaged(path, f"it is not LIBSVM text ({str(error)[:120]})") from error
    # The format may omit zeros, so a short line is known to be cut only if it has no end.
    if len(labels) and not text.endswith("\n") and SIDE**2 - 1 not in values[-1].indices:
        raise damaged(path, f"its last image, number {len(labels)}, is cut short")
    return _checked(path, (values.toarray().reshape(-1, SIDE, SIDE) + 1) / 2, labels - 1)


def npz(path: Path, split: str) -> LabelledImages:
    """USPS as bytes, under the keys `x_train`, `y_train`, `x_test` and `y_test`."""
    try:
        with np.load(io.BytesIO(read(path)), allow_pickle=False) as arrays:
            images, labels = arrays[f"x_{split}"], arrays[f"y_{split}"]
        if images.dtype != np.uint8:
            raise ValueError(f"its images are {images.dtype}, not uint8")
        return _checked(path, images.reshape(len(images), SIDE, SIDE) / 255, labels)
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise damaged(path, error) from error


def idx_pair(images: Path, labels: Path) -> LabelledImages:
    """Fashion-MNIST, from its IDX files of images and of labels."""
    pixels, classes = _idx(images, 3), _idx(labels, 1)
    if len(pixels) != len(classes):
        raise damaged(labels, f"it has {len(classes)} labels for {len(pixels)} images in {images}")
    return _checked(labels, pixels / np.float32(255), classes)


def _idx(path: Path, axes: int) -> NDArray[np.uint8]:
    """The array of bytes in an IDX file, which must have this many `axes`."""
    data, header = read(path), 4 + 4 * axes
    if len(data) < header or data[:4] != bytes([0, 0, 8, axes]):
        raise damaged(path, f"it does not start as an IDX file of bytes with {axes} axes")
    shape = struct.unpack(f">{axes}I", data[4:header])
    if (size := len(data) - header) != math.prod(shape) or not size:
        raise damaged(path, f"it has {size:,} bytes of data for the shape {shape}")
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape)


def _checked(
    path: Path, images: NDArray[np.floating], labels: NDArray[np.generic]
) -> LabelledImages:
    """The images and labels in their final dtypes, once both are found to be in range."""
    if not len(images) or labels.shape != images.shape[:1]:
        raise damaged(path, f"it has {len(images)} images and {labels.size} labels")
    if (bad := ~np.isin(labels, range(10))).any():
        raise damaged(path, f"the label of image {bad.argmax() + 1} is not one of the ten classes")
    if (wild := ~(np.abs(images - 0.5) <= 0.501).all((1, 2))).any():
        raise damaged(path, f"image {wild.argmax() + 1} has a pixel out of range")
    return images.astype(np.float32), labels.astype(np.int64)
