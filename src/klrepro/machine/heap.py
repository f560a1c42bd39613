"""This process's freed memory."""

import ctypes

_libc = ctypes.CDLL(None)


def release_free_memory() -> None:
    """glibc keeps freed blocks that lie below one in use. After a large model's pass those are gigabytes."""
    _libc.malloc_trim(0)
