import pytest

from stagemesh.runtime.plugins import load_plugins
from stagemesh.testing.backend_suite import BackendSuite
from stagemesh.testing.sharing_suite import SharingSuite


class Llama:
    @pytest.fixture
    def backend(self, ref):
        return load_plugins().backend_for(ref)

    @pytest.fixture
    def ref(self, smol):
        return str(smol)


class TestLlama(Llama, BackendSuite):
    pass


class TestSharedLlama(Llama, SharingSuite):
    pass
