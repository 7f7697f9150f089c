import pytest

from core.config.proposers import PLUGINS
from stagemesh.config import sources
from stagemesh.config.merge import merge
from stagemesh.config.settings import SETTINGS


@pytest.fixture
def read(tmp_path):
    """The settings that a file, variables and flags give."""

    def read(text="", env=None, plugins=PLUGINS, **flags):
        path = tmp_path / "mesh.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        flags = dict.fromkeys(SETTINGS) | flags
        overrides = sources.from_environment(env or {}, flags) | sources.from_flags(flags)
        return merge(sources.from_file(path), overrides, plugins, env or {})

    return read
