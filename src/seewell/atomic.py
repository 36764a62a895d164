"""Writes a file or a folder so that it appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError

_UNFINISHED = ".saving-"
_EARLIER = "earlier-"


def write_whole(target: Path, write: Callable[[Path], object]) -> None:
    """`write` fills a path beside `target`, which then takes its place. Raises OSError."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=_UNFINISHED) as scratch:
        try:
            write(new := Path(scratch, "new"))
        except SafetensorError as error:  # Even for a full disk, it raises no OSError.
            raise OSError(str(error)) from error
        for path in filter(Path.is_file, [new, *new.rglob("*")]):
            sync(path)
        if new.is_dir() and target.exists():
            target.rename(Path(scratch, _EARLIER + target.name))
        try:
            new.replace(target)
        finally:
            _put_back(Path(scratch))


def remove_whole(folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=_UNFINISHED) as scratch:
        folder.rename(Path(scratch, "removed"))


def remove_unfinished(parent: Path) -> None:
    """What a killed process left there. Nobody else may be writing."""
    for each in parent.glob(f"{_UNFINISHED}*"):
        _put_back(each)
        shutil.rmtree(each, ignore_errors=True)


def _put_back(scratch: Path) -> None:
    """A folder that made way for one that never came."""
    for each in scratch.glob(f"{_EARLIER}*"):
        if not (target := scratch.with_name(each.name.removeprefix(_EARLIER))).exists():
            each.rename(target)


def sync(file: Path) -> None:
    with file.open("ab") as opened:
        os.fsync(opened)
