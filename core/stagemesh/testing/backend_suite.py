"""What the core relies on in a backend, as tests for pytest with anyio's plugin."""

import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import pairwise
from pathlib import Path

import anyio
import pytest

from stagemesh.backend import Backend, Hardware, Model, StageOptions
from stagemesh.errors import StageError
from stagemesh.requests import Sampling
from stagemesh.runtime.weights.hashing import true_hashes, with_hashes
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.windows import Ahead, Close, Fork, Load, Move, Opening, Outcome, Save, Window

OPTIONS = StageOptions(context=256, slots=2, width=64, exact=True, drafts=True)
SAMPLING = Sampling(temperature=0.9, seed=7, presence_penalty=0.5, ignore_eos=True)
TEXT = "One, two, three. One, two, three. One,"

Run = Callable[..., Awaitable[Sequence[Outcome]]]


class BackendSuite:
    """Subclass it, with the fixtures `backend` and `ref`: a small model that can be exact."""

    pytestmark = pytest.mark.anyio

    @pytest.fixture
    async def model(self, backend: Backend, ref: str, tmp_path: Path) -> Model:
        return await backend.resolve(ref, ModelStore(tmp_path / "store"), lambda *_: None)

    @pytest.fixture
    async def prompt(self, backend: Backend, model: Model) -> list[int]:
        tokenizer = await backend.tokenizer(_holding(model, range(0)))
        return list(await tokenizer.encode(TEXT))

    async def test_a_ref_is_identified_and_its_blobs_match_their_hashes(
        self, backend: Backend, ref: str, model: Model
    ) -> None:
        assert backend.identify(ref)
        assert model.manifest.backend == backend.name
        if not model.manifest.hashed:
            assert len({blob.sha256 for blob in model.manifest.blobs}) == len(model.manifest.blobs)
            model = with_hashes(model, true_hashes(model, lambda *_: None))
        for blob in model.manifest.blobs:
            extent = model.extents[blob.sha256]
            async with await anyio.open_file(extent.path, "rb") as file:
                await file.seek(extent.offset)
                assert hashlib.sha256(await file.read(blob.size)).hexdigest() == blob.sha256

    async def test_traits_need_no_weights_and_grow_with_the_slots(
        self, backend: Backend, model: Model
    ) -> None:
        bare = _holding(model, range(0))
        few = await backend.assess(bare, OPTIONS)
        many = await backend.assess(bare, StageOptions(context=256, slots=8, width=64))
        assert len(few.cache_bytes) == len(few.work_bytes) == model.manifest.layers
        assert sum(many.cache_bytes) > sum(few.cache_bytes)
        assert all(0 < cut < model.manifest.layers for cut in model.manifest.cuts)

    async def test_pieces_spell_the_text_that_was_encoded(
        self, backend: Backend, model: Model, prompt: list[int]
    ) -> None:
        tokenizer = await backend.tokenizer(model)
        assert b"".join(map(tokenizer.piece, prompt)).decode().strip() == TEXT
        assert all(0 <= token < tokenizer.size for token in (*prompt, *tokenizer.ends))

    async def test_cuts_do_not_change_the_answer(
        self, backend: Backend, model: Model, prompt: list[int]
    ) -> None:
        cuts, answers = model.manifest.cuts, []
        for chosen in ([], sorted({*cuts[:1], *cuts[-1:]})):
            async with _ring(backend, model, chosen) as run:
                answers.append(await _decode(run, prompt, 6))
        assert answers[0] == answers[1]

    async def test_a_draft_is_accepted_up_to_its_first_wrong_token_and_rolled_back(
        self, backend: Backend, model: Model, prompt: list[int]
    ) -> None:
        if (await backend.assess(model, OPTIONS)).rewind < 2:
            pytest.skip("this model cannot rewind")
        async with _ring(backend, model, model.manifest.cuts[:1]) as run:
            answer = await _decode(run, prompt, 6)
            await _decode(run, prompt, 1, slot=1)
            wrong = (answer[3] + 1) % model.manifest.vocabulary
            (outcome,) = await run(Window(1, 0, len(prompt), [*answer[:3], wrong, wrong], 5))
            assert list(outcome.tokens) == answer[1:4]
            (outcome,) = await run(Window(1, 1, len(prompt) + 3, answer[3:5], 2))
            assert list(outcome.tokens) == answer[4:6]

    async def test_going_ahead_gives_the_tokens_of_plain_decoding(
        self, backend: Backend, model: Model, prompt: list[int]
    ) -> None:
        async with _ring(backend, model, []) as run:
            answer = await _decode(run, prompt, 7)
            await _decode(run, prompt, 1)
            (outcome,) = await run(Window(0, 0, len(prompt), answer[:1], 1, ahead=Ahead(5)))
            count = len(outcome.tokens)
            (last,) = await run(Window(0, 0, len(prompt) + count, outcome.tokens[-1:], 1))
        assert count <= 5
        assert [*outcome.tokens, *last.tokens] == answer[1 : count + 2]

    async def test_a_sequence_can_be_rebuilt_from_its_tokens(
        self, backend: Backend, model: Model, prompt: list[int]
    ) -> None:
        async with _ring(backend, model, []) as run:
            answer = await _decode(run, prompt, 8)
            await run(Close(0, 1))
            assert await _decode(run, prompt, 8, answer=answer[:3]) == answer

    async def test_sequences_in_one_frame_do_not_disturb_each_other(
        self, backend: Backend, model: Model, prompt: list[int]
    ) -> None:
        prompts, opening = [prompt[:9], prompt[3:8]], Opening(SAMPLING, b"", ())
        async with _ring(backend, model, model.manifest.cuts[-1:]) as run:
            alone = [await _decode(run, tokens, 1) for tokens in prompts]
            outcomes = await run(*(Window(n, 1, 0, prompts[n], 1, opening) for n in (1, 0)))
        assert {o.slot: list(o.tokens) for o in outcomes} == dict(enumerate(alone))

    async def test_a_slot_that_is_forked_or_saved_and_loaded_goes_on_as_it_would_have(
        self, backend: Backend, model: Model, prompt: list[int], tmp_path: Path
    ) -> None:
        if not (await backend.assess(model, OPTIONS)).copies:
            pytest.skip("this backend makes no moves")
        (file := tmp_path / "saved").write_bytes(bytes(4 << 20))
        rest = Window(1, 0, 8, prompt[8:], 1, Opening(SAMPLING, b"", ()))
        async with _ring(backend, model, []) as run:
            answer = await _decode(run, prompt, 1)
            await run(Window(0, 0, 0, prompt[:8], checkpoint=0))
            with anyio.CancelScope() as scope:  # as when a topology fails in mid-frame
                scope.cancel()
                await run(Window(0, 0, 8, prompt[8:]))
            assert not await run(Save(0, 0, 8, str(file)))
            for move in Fork(1, 0, 8, 0), Load(1, 0, 8, str(file)):
                await run(Window(1, 0, 0, prompt[3:]))
                assert not await run(move)
                assert [list(outcome.tokens) for outcome in await run(rest)] == [answer]

    async def test_a_window_after_a_gap_is_refused(
        self, backend: Backend, model: Model, prompt: list[int]
    ) -> None:
        async with _ring(backend, model, []) as run:
            await run(Window(0, 0, 0, prompt[:4]))
            with pytest.raises(StageError):
                await run(Window(0, 0, 5, prompt[5:6]))


def _holding(model: Model, layers: range) -> Model:
    """The model as a node has it that fetched only these layers."""
    hashes = [blob.sha256 for blob in model.manifest.needed(layers)]
    return Model(model.manifest, {sha256: model.extents[sha256] for sha256 in hashes})


@asynccontextmanager
async def _ring(backend: Backend, model: Model, cuts: Sequence[int]) -> AsyncIterator[Run]:
    async with AsyncExitStack() as stack:
        stages = []
        for start, end in pairwise([0, *cuts, model.manifest.layers]):
            layers = range(start, end)
            opening = backend.stage(_holding(model, layers), layers, OPTIONS, Hardware(threads=1))
            stages.append(await stack.enter_async_context(opening))

        async def run(*given: Window | Move) -> Sequence[Outcome]:
            """A move has an outcome only where it has failed."""
            if not isinstance(move := given[0], Window):
                errors = [await stage.move(move) for stage in stages]
                return [Outcome(move.slot, error=error) for error in errors if error]
            windows, activations = [each for each in given if isinstance(each, Window)], b""
            for stage in stages:
                assert len(activations) == stage.row_bytes * sum(len(w.tokens) for w in windows)
                output = await stage.run(windows, activations)
                activations = output.activations
            return output.outcomes

        yield run


async def _decode(
    run: Run, prompt: list[int], length: int, slot: int = 0, answer: Sequence[int] = ()
) -> list[int]:
    tokens = list(answer)
    window = Window(slot, 0, 0, [*prompt, *answer], 1, Opening(SAMPLING, b"", answer))
    while len(tokens) < length:
        (outcome,) = await run(window)
        tokens += outcome.tokens
        window = Window(slot, 0, len(prompt) + len(tokens) - 1, tokens[-1:], 1)
    return tokens
