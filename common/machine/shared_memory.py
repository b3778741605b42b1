"""Memory that one user's processes share. It has no path, and ends with the last that maps it.

It is a memfd, so the size of /dev/shm does not limit it. Others open it through its owner's entry
in /proc, which Linux allows only to those who can also read that process's environment.
"""

import ctypes
import fcntl
import mmap
import os
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Self

_HUGE_PAGE_BYTES = 2 << 20
# Linux's values, which Python does not name.
_MAP_FIXED, _MAP_NORESERVE, _MADV_COLLAPSE = 0x10, 0x4000, 25
_NOT_NEAR = "it is on another host, in another container, or run by another user"


class SharingError(Exception):
    pass


def check_support() -> None:
    if not (hasattr(os, "memfd_create") and Path("/proc/self/fd").is_dir()):
        raise SharingError("shared memory needs Linux, with /proc")


class SharedMemory:
    def __init__(self, descriptor: int) -> None:
        """Takes over the descriptor, and maps its file where huge pages can back it."""
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        size = os.fstat(descriptor).st_size
        # Python cannot choose a mapping's address, so the file is mapped over part of a larger one.
        self._mapping = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))
        self._skipped = -start % _HUGE_PAGE_BYTES
        self.address = start + self._skipped
        _map_over(self.address, size, descriptor)
        self.view = memoryview(self._mapping)[self._skipped : self._skipped + size]
        self._advise(mmap.MADV_HUGEPAGE, 0, size)

    @classmethod
    def create(cls, name: str, size: int) -> Self:
        """`size` bytes, which take no memory until they are touched."""
        check_support()
        try:
            descriptor = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            try:
                os.fchmod(descriptor, 0o600)
                os.ftruncate(descriptor, size + -size % _HUGE_PAGE_BYTES)
                # If the file could shrink, a process that read past its end would be killed.
                fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
            except OSError:
                os.close(descriptor)
                raise
            return cls(descriptor)
        except OSError as error:
            raise SharingError(f"cannot make shared memory: {error.strerror}") from None

    @classmethod
    def open(cls, name: str, pid: int, descriptor: int) -> Self:
        """Maps what another process made. `name` must be unguessable, since it is the proof."""
        try:
            # O_PATH only finds the file. A stranger's file is never opened, let alone written.
            found = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_PATH | os.O_CLOEXEC)
        except OSError:
            raise SharingError(_NOT_NEAR) from None
        try:
            own_path = Path(f"/proc/self/fd/{found}")
            is_named = str(own_path.readlink()) == f"/memfd:{name} (deleted)"
            if not is_named or os.fstat(found).st_uid != os.geteuid():
                raise SharingError(_NOT_NEAR)
            return cls(os.open(own_path, os.O_RDWR | os.O_CLOEXEC))
        except OSError as error:
            raise SharingError(f"cannot map its memory: {error.strerror}") from None
        finally:
            os.close(found)

    def commit(self, offset: int, size: int) -> None:
        """Backs a range with memory, in huge pages if it can: each process faults on each page."""
        first, end = offset - offset % _HUGE_PAGE_BYTES, offset + size
        end += -end % _HUGE_PAGE_BYTES
        # Most systems give shared memory no huge pages of their own accord, but since 6.1 Linux
        # does when asked. Each needs a small page to start from, and reading a hole makes one.
        bytes(self.view[first:end:_HUGE_PAGE_BYTES])
        if not self._advise(_MADV_COLLAPSE, first, end - first):
            bytes(self.view[offset : offset + size : mmap.PAGESIZE])

    def release(self, offset: int, size: int) -> None:
        """Gives a range's memory back to the system. It then reads as zeros."""
        self._advise(mmap.MADV_REMOVE, offset, size)

    def _advise(self, advice: int, offset: int, size: int) -> bool:
        with suppress(OSError):
            self._mapping.madvise(advice, self._skipped + offset, size)
            return True
        return False


def _map_over(address: int, size: int, descriptor: int) -> None:
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if call(address, size, access, flags, descriptor, 0) != address:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
