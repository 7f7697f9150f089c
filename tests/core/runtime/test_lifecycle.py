import pytest

from stagemesh.runtime.models.lifecycle import SHUN_SECONDS, Lifecycle, Loss, Phase


def loading(patience=60):
    life = Lifecycle(patience)
    life.elected()
    life.prepared()
    life.planned()
    return life


def load_again(life):
    life.recovered()
    life.prepared()
    life.planned()


def test_a_failover_shows_its_reason_until_the_model_is_ready_again():
    life = loading()
    life.loaded()
    assert life.lost(Loss("b has gone", "link", "b"), now=0)
    load_again(life)
    assert (life.state, life.reason) == ("loading", "b has gone")
    life.loaded()
    assert (life.state, life.reason) == ("ready", "")


@pytest.mark.parametrize(
    ("ready", "cause", "shunned"),
    [(True, "link", ()), (True, "crash", ()), (False, "crash", ("b",)), (True, "stuck", ("b",))],
)
def test_a_worker_is_passed_over_for_a_while_only_for_its_own_fault(ready, cause, shunned):
    life = loading()
    if ready:
        life.loaded()
    life.lost(Loss("", cause, "b"), now=0)
    assert (life.shunned(1), life.shunned(SHUN_SECONDS)) == (shunned, ())


def test_each_false_start_lengthens_the_pause_and_a_ready_topology_ends_it():
    life = loading()
    for pause in (1, 2, 3):
        assert not life.lost(Loss("", "refusal", "b"), now=0)
        assert life.pause == pause
        load_again(life)
    life.loaded()
    life.lost(None, now=0)
    assert life.pause == 0


def test_patience_is_spent_only_while_requests_wait_and_a_token_restores_it():
    life = loading(patience=2)
    assert not any(life.ticked(1, requests=0, generated=0) for _ in range(9))
    assert not any(life.ticked(1, requests=1, generated=n // 2) for n in range(9))
    assert [life.ticked(1, requests=1, generated=4) for _ in range(3)] == [False, False, True]


def test_an_event_out_of_turn_is_refused_and_an_ended_model_stays_so():
    life = loading()
    with pytest.raises(RuntimeError, match="from LOADING to PREPARING"):
        life.recovered()
    life.ended("it is broken")
    with pytest.raises(RuntimeError):
        life.stepped_down()
    assert (life.phase, life.reason) == (Phase.ENDED, "it is broken")
