"""Scratch folders in which an export assembles its files, and which a later export clears if it was killed."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

FOLDER_PREFIX = ".xsoilcnn-export-"
LOCK_NAME = "lock"


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a new folder in `parent`, and remove it afterwards.

    A lock in the folder shows that it is in use. The system frees the lock if this process dies.
    """
    from filelock import FileLock

    _remove_abandoned_folders(parent)
    with tempfile.TemporaryDirectory(prefix=FOLDER_PREFIX, dir=parent) as name, FileLock(Path(name, LOCK_NAME)):
        yield Path(name)


def _remove_abandoned_folders(parent: Path) -> None:
    """Remove the scratch folders that hold files but are not locked."""
    from filelock import FileLock

    for folder in parent.glob(f"{FOLDER_PREFIX}*"):
        # A lock that another export holds raises a TimeoutError, which is an OSError.
        with suppress(OSError):
            # An empty folder may be an instant away from getting its lock.
            if not any(folder.iterdir()):
                continue
            with FileLock(folder / LOCK_NAME, timeout=0):
                is_abandoned = any(file.name != LOCK_NAME for file in folder.iterdir())
            if is_abandoned:
                shutil.rmtree(folder)
