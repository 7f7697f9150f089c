import random
import tracemalloc
from types import SimpleNamespace

import pytest

from stagemesh import ProposerContext
from stagemesh.testing.proposer_suite import ProposerSuite
from stagemesh_suffix import Settings, stagemesh_proposers
from stagemesh_suffix.index import Index
from stagemesh_suffix.memory import Memory, Writer
from work import lines_run

VOCABULARY = 50_000
TEXT = list(range(1000, 1300))


class TestConformance(ProposerSuite):
    @pytest.fixture
    def spec(self):
        return stagemesh_proposers(Settings())[0]


def proposer(ngram_min=3, ngram_max=32, **settings):
    tokenizer = SimpleNamespace(size=VOCABULARY)
    context = ProposerContext(tokenizer=tokenizer, ngram_min=ngram_min, ngram_max=ngram_max)
    return stagemesh_proposers(Settings(**settings))[0].create(context)


def told(prompt, answer=(), by=None, caller="a"):
    drafter = (by or proposer()).open(caller)
    drafter.extend(prompt)
    drafter.propose([], 1)
    drafter.extend(answer)
    return drafter


def round_trips(prompt, answer, by=None):
    """How many an answer takes, if drafts are extended for as long as they are right."""
    drafter, done, trips = told(prompt, by=by), 0, 0
    while done < len(answer):
        right = []
        while draft := drafter.propose(right, 64).tokens:
            for token in draft:
                if answer[done + len(right) :][:1] != [token]:
                    break
                right.append(token)
            else:
                continue
            break
        drafter.extend(answer[done : done + len(right) + 1])
        done, trips = done + len(right) + 1, trips + 1
    return trips


@pytest.mark.parametrize("shortest", [3, 5, 40])
def test_nothing_is_drafted_below_ngram_min(shortest):
    def draft(matched):
        return told(TEXT, TEXT[50 - matched : 50], proposer(shortest, 64)).propose([], 4).tokens

    assert not draft(shortest - 1)
    assert draft(shortest) == TEXT[50:54]


def test_a_longer_match_gives_a_longer_and_surer_draft():
    short, long = (told(TEXT + TEXT[50 - n : 50]).propose([], 200) for n in (3, 20))
    assert len(short.tokens) < len(long.tokens)
    assert short.chances[0] < short.chances[5] < long.chances[0] < 1


def test_one_old_long_match_beats_many_recent_short_ones():
    recent = [token for n in range(500) for token in (2000 + n, *TEXT[47:50], 7)]
    assert told(TEXT + recent + TEXT[42:50]).propose([], 3).tokens == TEXT[50:53]


def test_the_commoner_continuation_wins_and_its_chance_dips_there():
    def record(n, value):
        return [2000 + n, 1, 2, 3, 4, value, 9]

    history = [*record(0, 5), *record(1, 5), *record(2, 5), *record(3, 6), 2004, 1, 2, 3]
    draft = told(history).propose([], 3)
    assert draft.tokens == [4, 5, 9]
    assert draft.chances[1] < min(draft.chances[0], draft.chances[2])


def test_a_draft_goes_on_from_what_is_in_flight():
    assert told(TEXT, TEXT[:5]).propose(TEXT[5:150], 4).tokens == TEXT[150:154]


def test_a_repeating_phrase_is_drafted_past_the_end_of_the_history():
    assert told([1, 2, 3] * 4).propose([1], 8).tokens == [2, 3, 1, 2, 3, 1, 2, 3]


def test_of_equal_matches_it_keeps_to_the_place_that_it_was_copying():
    shared = list(range(100, 150))
    prompt = [*TEXT[:20], *shared, 1, *TEXT[20:40], *shared, 2, 3]
    assert told(prompt, TEXT[:20] + shared).propose([], 1).tokens == [1]


@pytest.mark.parametrize(
    ("edit", "trips"),
    [([7, *TEXT[51:]], 1), ([7, 8, 9, *TEXT[50:]], 4), (TEXT[60:], 1), ([7, 8, *TEXT[53:]], 3)],
    ids=["changed", "inserted", "deleted", "replaced"],
)
def test_a_copy_is_picked_up_by_the_first_token_after_an_edit(edit, trips):
    assert round_trips(TEXT, TEXT[:50] + edit) == round_trips(TEXT, TEXT) + trips


def test_without_resume_every_draft_needs_an_exact_match():
    drafter = told(TEXT, [*TEXT[:50], 7, *TEXT[51:53]], proposer(resume=False))
    assert not drafter.propose([], 4).tokens


@pytest.mark.parametrize("new", [[8], [8, 9, 10], [7, 9]])
def test_a_rename_is_learnt_from_its_first_uses(new):
    def using(name, times):
        return [t for at in range(0, 20 * times, 20) for t in (*TEXT[at : at + 20], *name)] + TEXT[
            -9:
        ]

    assert round_trips(using([7], 10), using(new, 10)) == round_trips(using([7], 2), using(new, 2))


def test_a_change_that_is_not_repeated_is_soon_forgotten():
    source = [t for at in range(0, 200, 20) for t in (*TEXT[at : at + 20], 7)]
    answer = [*source[:20], 8, *source[21:]]
    assert round_trips(source, answer) <= round_trips(source, source) + 2


def test_a_callers_earlier_request_feeds_its_drafts():
    shared = proposer()
    told(TEXT, by=shared)
    assert told([5, *TEXT[:4]], by=shared).propose([], 3).tokens == TEXT[4:7]


def test_a_history_that_is_sent_again_is_stored_once():
    memory, chance, history = Memory(VOCABULARY, 32), random.Random(0), []
    for turn in range(20):
        history += chance.choices(range(VOCABULARY), k=500)
        Writer(memory).write([turn, *history])  # with a clock in its system prompt
    once = Memory(VOCABULARY, 32)
    Writer(once).write(history)
    assert memory.size < 1.1 * once.size


def test_the_least_recent_caller_is_forgotten_to_keep_within_the_budget():
    shared, chance = proposer(memory_mib=1), random.Random(0)
    tracemalloc.start()
    for caller in range(12):
        told(TEXT + chance.choices(range(VOCABULARY), k=1500), by=shared, caller=str(caller))
    shared.open("another")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1.1 * 2**20
    assert told(TEXT[5:9], by=shared, caller="11").propose([], 1).tokens
    assert not told(TEXT[5:9], by=shared, caller="0").propose([], 1).tokens


@pytest.mark.parametrize("tokens", [0, 1, 10])
def test_callers_who_come_once_are_counted_and_push_out_none_who_returned(tokens):
    shared = proposer(memory_mib=1)
    for _ in range(2):
        told(TEXT, by=shared, caller="regular")
    tracemalloc.start()
    for caller in range(2500):
        told(TEXT[:tokens], by=shared, caller=f"{caller:032}")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1.1 * 2**20
    assert told(TEXT[5:9], by=shared, caller="regular").propose([], 1).tokens


def test_a_new_caller_finds_room_among_those_who_returned():
    shared, chance = proposer(memory_mib=1), random.Random(0)
    for caller in "aabbccddeeff":
        told(chance.choices(range(VOCABULARY), k=700), by=shared, caller=caller)
    told(TEXT + chance.choices(range(VOCABULARY), k=1000), by=shared, caller="new")
    shared.open("f")
    assert told(TEXT[5:9], by=shared, caller="new").propose([], 1).tokens


@pytest.mark.parametrize("alphabet", [2, 5, 30])
def test_the_longest_match_is_always_found(alphabet):
    memory, text = Memory(VOCABULARY, 32), random.Random(1).choices(range(alphabet), k=3000)
    writer, spelt = Writer(memory), bytes(text)
    for end in range(100, len(text), 50):
        writer.write(text[len(writer.tail) : end])
        longest = max(n for n in range(33) if spelt[end - n : end] in spelt[: end - 1])
        found = memory.matches(writer.context, 1, 32)
        assert max((length for length, _, _ in found), default=0) == longest
        assert all(text[at - n : at] == text[end - n : end] for n, _, at in found)


def test_the_index_finds_neighbours_across_its_pages():
    index, entries = Index(), random.Random(2).sample(range(0, 8000, 2), 4000)
    for entry in entries:
        index.add(entry)
    for key in range(7, 7993, 2):
        assert index.around(key, 3) == ([key - 1, key - 3, key - 5], [key + 1, key + 3, key + 5])


@pytest.mark.parametrize("contexts", [1, VOCABULARY], ids=["one phrase", "changing contexts"])
def test_work_does_not_grow_with_repetitive_history(contexts):
    def work(length):
        chance = random.Random(3)
        drafter = told(
            [t for _ in range(length // 5) for t in (chance.randrange(contexts), 1, 2, 3, 4)]
        )
        with lines_run() as lines:
            for _ in range(20):
                drafter.extend([chance.randrange(contexts), 1, 2, 3])
                drafter.propose([], 64)
                drafter.extend([4])
        return lines.total()

    assert work(100_000) < 1.5 * work(1_000)
