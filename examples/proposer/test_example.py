import pytest
from stagemesh_example import stagemesh_proposers

from stagemesh.testing.proposer_suite import ProposerSuite


class TestExample(ProposerSuite):
    @pytest.fixture
    def spec(self):
        return stagemesh_proposers()[0]
