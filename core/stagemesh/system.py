"""What the operating system says of this machine."""

import os
import subprocess
import sys

import psutil


def available_memory() -> int:
    """The bytes of RAM that a program can take with no swapping. It blocks."""
    available: int = psutil.virtual_memory().available
    if sys.platform == "darwin":
        # psutil leaves out the cached files that were read lately, such as a model's own.
        kinds = "free", "purgeable", "pageable_external"
        size, *pages = sysctl("hw.pagesize", *(f"vm.page_{kind}_count" for kind in kinds))
        available = max(available, size * sum(pages))
    return available


def sysctl(*names: str) -> list[int]:
    return list(map(int, subprocess.check_output(["/usr/sbin/sysctl", "-n", *names]).split()))


def crowds_out(size: int) -> bool:
    """Whether so many bytes of files would take all of the system's cache, and could be dropped."""
    return sys.platform == "linux" and size > 1 << 30 and size > available_memory()


def uncache(descriptor: int, offset: int = 0, size: int = 0) -> None:
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)
