"""Holds the layering of imports: import-linter, told of every plugin that is in plugins/."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

CONTRACTS = """
[tool.importlinter]
root_packages = {everything}
include_external_packages = true

[[tool.importlinter.contracts]]
name = "The core imports no plugin, and knows nothing of GGUF or llama.cpp"
type = "forbidden"
source_modules = ["stagemesh"]
forbidden_modules = {foreign}

[[tool.importlinter.contracts]]
name = "A plugin imports only the export list"
type = "forbidden"
source_modules = {plugins}
forbidden_modules = ["stagemesh.*"]
allow_indirect_imports = true

[[tool.importlinter.contracts]]
name = "No plugin imports another"
type = "independence"
modules = {plugins}

[[tool.importlinter.contracts]]
name = "The core's layers import downwards"
type = "layers"
containers = ["stagemesh"]
layers = ["cli", "runtime", "decoding | placement", "config"]

[[tool.importlinter.contracts]]
name = "The runtime's layers import downwards"
type = "layers"
containers = ["stagemesh.runtime"]
exhaustive = true
layers = [
  "serve",
  "http | listed | node",
  "managing | overview | replay",
  "answering",
  "accounts | models",
  "serving",
  "weights",
  "peers",
  "mailbox | records",
  "disk | faults | logs | plugins | progress | resources | sinks | wakeup | writing",
]

[[tool.importlinter.contracts]]
name = "The llama plugin's layers import downwards"
type = "layers"
containers = ["stagemesh_llama"]
exhaustive = true
layers = [
  "backend | child",
  "adapters | running | vetting",
  "fetch | text | vision",
  "grammar | stage",
  "process",
  "binding | calls | channel | crashes",
]

[[tool.importlinter.contracts]]
name = "Decoding, placement and a model's life cycle do no I/O"
type = "forbidden"
source_modules = [
  "stagemesh.decoding",
  "stagemesh.placement",
  "stagemesh.runtime.answering.directory",
  "stagemesh.runtime.models.duties",
  "stagemesh.runtime.models.lifecycle",
]
forbidden_modules = ["anyio", "httpx", "socket", "subprocess", "threading", "time"]
allow_indirect_imports = true

[[tool.importlinter.contracts]]
name = "Only the server and the process import asyncio"
type = "forbidden"
source_modules = ["stagemesh"]
forbidden_modules = ["asyncio"]
ignored_imports = ["stagemesh.runtime.http.** -> asyncio", "stagemesh.runtime.serve -> asyncio"]
unmatched_ignored_imports_alerting = "none"
"""

root = Path(__file__).resolve().parents[1]
packages = sorted(root.glob("plugins/*/stagemesh_*"))
plugins = [package.name for package in packages]
path = os.pathsep.join(str(package.parent) for package in [root / "core/stagemesh", *packages])

with tempfile.TemporaryDirectory() as scratch:
    config = Path(scratch, "contracts.toml")
    config.write_text(
        CONTRACTS.format(
            plugins=plugins,
            everything=["stagemesh", *plugins],
            foreign=["cffi", "gguf", *plugins],
        )
    )
    command = ["lint-imports", "--no-cache", str(config)]
    sys.exit(subprocess.call(command, env={**os.environ, "PYTHONPATH": path}))
