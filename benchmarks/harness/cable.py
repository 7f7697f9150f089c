"""An emulated wired link, for Linux. A relay could not add 0.1 ms without a core of its own."""

import os
import struct
import subprocess
from pathlib import Path

_STATE = struct.Struct("ddqq")
"""As in cable.c."""


def build(folder):
    library, source = folder / "cable.so", Path(__file__).with_suffix(".c")
    flags = "-O2", "-shared", "-fPIC", "-U_FORTIFY_SOURCE"  # which has its own `read` and `recv`
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
    return library


class Cable:
    """It delays all that one node receives. Start the node with `env`."""

    def __init__(self, library, path, rtt_ms, mbit):
        self._path, self._rtt_ms, self._mbit = path, rtt_ms, mbit
        path.write_bytes(_STATE.pack(1e6 * rtt_ms / 2, 8e9 / (1e6 * mbit), 0, 0))
        self.env = {"LD_PRELOAD": str(library), "CABLE": str(path)}

    def check(self, peer, least_reads):
        """`peer` is from the node's status. No stage measures that, so reads are counted too."""
        if peer["rtt_ms"] < 0.9 * self._rtt_ms or peer["mbit"] > 1.2 * self._mbit:
            raise SystemExit(
                f"The link of {self._rtt_ms:g} ms and {self._mbit:g} Mbit is not in effect: the "
                f"nodes measure {peer['rtt_ms']:g} ms and {peer['mbit']:.0f} Mbit."
            )
        if (reads := _STATE.unpack(self._path.read_bytes())[2]) < least_reads:
            raise SystemExit(
                f"The stage has got round the link: {reads} reads crossed it, of {least_reads} or "
                "more. Have cable.c take over the call that it reads with."
            )
