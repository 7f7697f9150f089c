"""What the operating system says of this machine."""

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
