"""Scratch folders for exports. One that a killed export left behind is removed by the next."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX, LOCK = ".xsoilcnn-export-", "lock"


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A new folder in `parent`. Its lock, which the system frees when a process dies, shows that it is in use."""
    from filelock import FileLock

    for folder in parent.glob(f"{PREFIX}*"):
        # A folder without any file may be an instant away from its lock. A held lock raises a TimeoutError.
        with suppress(OSError):
            if any(folder.iterdir()):
                with FileLock(folder / LOCK, timeout=0):
                    is_abandoned = any(file.name != LOCK for file in folder.iterdir())
                if is_abandoned:
                    shutil.rmtree(folder)
    with tempfile.TemporaryDirectory(prefix=PREFIX, dir=parent) as name, FileLock(Path(name, LOCK)):
        yield Path(name)
