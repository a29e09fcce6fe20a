"""Requests about the process's memory. Where the system has no such thing, they do nothing."""

import ctypes
import mmap
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def release_freed_memory() -> None:
    """Give the holes in the heap back to the kernel."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def release_mapped_pages(mapped: memoryview) -> None:
    """Let go of the pages of a mapped file that have been read. They come back if they are read again."""
    if isinstance(mapped.obj, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        mapped.obj.madvise(mmap.MADV_DONTNEED)


def keep_freed_memory() -> None:
    """Reuse large freed blocks from now on, instead of unmapping them and faulting them in again."""
    if platform.libc_ver()[0] == "glibc":
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 1 << 30)
