import pytest

from stagemesh.testing.proposer_suite import ProposerSuite
from stagemesh_mtp import stagemesh_proposers


class TestConformance(ProposerSuite):
    @pytest.fixture
    def spec(self):
        return stagemesh_proposers()[0]
