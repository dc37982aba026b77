"""The C allocator's settings. The commands change them; importing the package never does."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Stops glibc from handing each step's temporaries back to the kernel, which can halve a CPU's speed."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL("libc.so.6").mallopt(option, value)
