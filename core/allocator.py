"""Tunes the C allocator for a process that takes and frees a round's buffers again and again."""

import ctypes
import platform

# glibc's numbers for these settings.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def reuse_freed_memory() -> None:
    """Has glibc keep up to 512 MiB of freed memory, in blocks of up to 128 MiB, for the rest of the process.

    By default it gives each large block back to the system, and faults the next one in page by page.
    """
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_TRIM_THRESHOLD, 2**29)
        # A thread's own arena holds no large block for long.
        set_option(_ARENA_MAX, 1)
        # Older versions refuse a threshold over 32 MiB, and then keep the first.
        for threshold in (2**25, 2**27):
            set_option(_MMAP_THRESHOLD, threshold)
