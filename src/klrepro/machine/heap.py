"""This process's freed memory."""

import ctypes

import psutil

_SMALL_PROCESS_BYTES = 1.5e9

_libc = ctypes.CDLL(None)


def release_free_memory() -> None:
    """glibc keeps freed blocks that lie below one in use. After a large model's pass those are gigabytes.

    A small process keeps them: it has little to give back, and would fault it in again at every step.
    """
    if psutil.Process().memory_info().rss > _SMALL_PROCESS_BYTES:
        _libc.malloc_trim(0)
