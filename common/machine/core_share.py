"""Reads the table through which one machine's workers split its cores. The native ops write it."""

import mmap
import os
from pathlib import Path


class CoreShare:
    def __init__(self, setting: str) -> None:
        """`setting` is SLOT:FILE. FILE has a word for each worker, which is 0 while it is idle."""
        slot, _, path = setting.partition(":")
        with Path(path).open("rb") as file:
            table = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self.machine = f"{os.getppid()}-{os.fstat(file.fileno()).st_ino}"
        self._stamps, self._slot = memoryview(table).cast("Q"), int(slot)

    def busy_workers(self) -> int:
        """How many are computing, if this one is."""
        stamps = self._stamps.tolist()
        return len(stamps) - stamps.count(0) + (stamps[self._slot] == 0)
