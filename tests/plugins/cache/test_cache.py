import pytest

from stagemesh.testing.proposer_suite import ProposerSuite
from stagemesh_cache import CacheDrafter, stagemesh_proposers


class TestConformance(ProposerSuite):
    @pytest.fixture
    def spec(self):
        return stagemesh_proposers()[0]


def draft(history, guessed=b"", limit=1):
    drafter = CacheDrafter(2, 4)
    drafter.extend(history)
    return bytes(drafter.propose(guessed, limit).tokens)


def test_the_commonest_follower_beats_the_latest():
    assert draft(b"1abx2abx3aby4ab") == b"x"


def test_a_longer_ngram_beats_a_commoner_one():
    assert draft(b"zzaby1abx2abx3zzab") == b"y"


def test_nothing_is_drafted_below_ngram_min():
    assert draft(b"abcd-a") == b""


def test_a_draft_goes_on_from_what_is_in_flight():
    assert draft(b"abcdefgh-a", b"bc", 3) == b"def"
