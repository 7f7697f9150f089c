import pytest

from core.config.proposers import PLUGINS
from stagemesh.config import sources
from stagemesh.config.merge import merge


@pytest.fixture
def read(tmp_path):
    """The settings that a file, variables and flags give."""

    def read(text="", env=None, plugins=PLUGINS, **flags):
        path = tmp_path / "mesh.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        overrides = sources.from_environment(env or {}) | sources.from_flags(flags)
        return merge(sources.from_file(path), overrides, plugins, env or {})

    return read
