"""The C allocator's settings. The commands change them; importing the package never does."""

import ctypes
import platform

# The number by which `mallopt` knows each, and its value.
GLIBC_SETTINGS = {"trim_threshold": (-1, 2**31 - 1), "mmap_max": (-4, 0), "arena_max": (-8, 1)}


def keep_freed_memory() -> None:
    """Stops glibc from handing each step's temporaries back to the kernel, which can halve a CPU's speed."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in GLIBC_SETTINGS.values():
            ctypes.CDLL("libc.so.6").mallopt(option, value)


def release_freed_memory() -> None:
    """Between large pieces of work, so that the holes in a heap that is never trimmed do not add up."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL("libc.so.6").malloc_trim(0)
