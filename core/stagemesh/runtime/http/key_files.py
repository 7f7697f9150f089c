"""Files of keys, one on each line. A running node follows their changes."""

import hmac
import threading
from pathlib import Path

import anyio
import structlog

from stagemesh.callers import Caller
from stagemesh.config.values import read_text
from stagemesh.errors import UsageError
from stagemesh.runtime import disk

READ_SECONDS = 0.25
"""How long a request waits for a disk, before it goes by what the file held last."""

log = structlog.get_logger()


class KeyFile:
    def __init__(self, path: Path, flag: str, mesh_id: bytes, *, operator: bool) -> None:
        """With the mesh's id, a key is the same caller at every member and after a restart."""
        self.path = path
        self.operator = operator
        self.lines: dict[bytes, tuple[int, Caller]] = {}
        """By digest, which is all that is kept of a key: its line's number, and its caller."""
        self._flag = flag
        self._salt = b"stagemesh caller " + mesh_id
        self._reading = threading.Lock()
        self._awaited = False
        self._read_last = b""
        self._warned = ""
        if problem := self._take(read_text(path, flag)):
            raise UsageError(problem)

    def find(self, key: bytes) -> Caller | None:
        found = self.lines.get(self._digest(key))
        return found[1] if found else None

    async def refresh(self) -> None:
        """Requests that come meanwhile do not wait, so a stalled disk holds up only one."""
        if self._awaited or self._reading.locked():
            return
        self._awaited = True
        try:
            with anyio.move_on_after(READ_SECONDS):
                await disk.run(self._read_again, abandon=True)
        finally:
            self._awaited = False

    def _read_again(self) -> None:
        """A file that has gone or is empty admits nobody. One that cannot be read is as it was."""
        if not self._reading.acquire(blocking=False):
            return
        try:
            text = read_text(self.path, self._flag)
            problem = self._warned if self._digest(text.encode()) == self._read_last else None
            problem = self._take(text) if problem is None else problem
        except UsageError as error:
            problem, self._read_last = str(error), b""
            if isinstance(error.__cause__, FileNotFoundError):
                self.lines = {}
        finally:
            self._reading.release()
        if problem and problem != self._warned:
            log.warning("a key file has a problem", reason=problem, keys=len(self.lines))
        self._warned = problem

    def _take(self, text: str) -> str:
        """Returns what is wrong with it. Its other lines are taken even so."""
        lines, bad = {}, []
        for number, line in enumerate(text.splitlines(), 1):
            if not (key := line.strip()) or key.startswith("#"):
                continue
            if key.isascii() and key.isprintable():
                digest = self._digest(key.encode())
                name = f"file/{digest[:4].hex()}"
                caller = Caller(
                    id=digest[:8].hex(), name=name, account=name, operator=self.operator
                )
                lines[digest] = number, caller
            else:
                bad.append(number)
        self.lines, self._read_last = lines, self._digest(text.encode())
        file = f"The {self._flag} {self.path}"
        if bad:
            return f"{file} holds a key that is not plain ASCII text, on line {bad[0]}."
        return "" if lines else f"{file} holds no key. Write one key on each line."

    def _digest(self, key: bytes) -> bytes:
        return hmac.digest(self._salt, key, "sha256")
