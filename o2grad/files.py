"""Writing a file so that a failure leaves the earlier one whole."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from o2grad.errors import O2Error
from o2grad.state import interrupts


class FileError(O2Error, OSError):
    """A failure of the file system, which both `except O2Error` and `except OSError` catch."""


def as_path(path: Any) -> Path:
    """The user's argument as a path, with ``~`` expanded. It raises for other types."""
    if not isinstance(path, str | os.PathLike):
        raise O2Error(f"Expected the path of a file, not {path!r}. Pass a str or a pathlib.Path.")
    return Path(path).expanduser()


@contextmanager
def replacing(path: Any) -> Iterator[Path]:
    """An empty file that takes the place of `path` once the block has ended without an error."""
    target = as_path(path).resolve()
    draft = target.parent / f".{target.name[:100]}.{secrets.token_hex(4)}.part"
    with interrupts.deferred():
        try:
            if target.exists() and not target.is_file():
                raise OSError(0, "it is not a regular file")
            draft.touch(exist_ok=False)
            if target.exists():
                _replace(target, target)  # It changes nothing, but fails before the work is done.
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            interrupts.deliver()
            _replace(draft, target)
        except FileError:
            raise
        except OSError as error:
            raise FileError(
                f"Cannot write {str(path)!r}: {error.strerror or error}. Any earlier file there is "
                "unchanged. Check that the folder exists, is writable and has room."
            ) from error
        finally:
            with suppress(OSError):
                draft.unlink()


def _replace(source: Path, target: Path) -> None:
    try:
        os.replace(source, target)
    except PermissionError as error:
        raise FileError(
            f"Cannot replace {str(target)!r}, which is in use or read-only: {error.strerror}. On "
            "Windows, the result of an earlier as_file read keeps its file in use. Delete that "
            "tensor and its views first, or pass another path. The file is unchanged."
        ) from error
