import pytest

from stagemesh import (
    Hardware,
    Opening,
    Sampling,
    StageError,
    StageOptions,
    TransportContext,
    Window,
)
from stagemesh.testing import FakeBackend, Network
from stagemesh.testing.backend_suite import BackendSuite
from stagemesh.testing.sharing_suite import SharingSuite

OPTIONS = StageOptions(context=256, slots=1, width=64)
GREEDY = Sampling(temperature=0, ignore_eos=True)


class TestFakeBackend(BackendSuite):
    @pytest.fixture
    def backend(self, tmp_path):
        return FakeBackend(tmp_path)

    @pytest.fixture
    def ref(self):
        return "fake"


class TestSharedFakeBackend(SharingSuite):
    @pytest.fixture
    def backend(self, tmp_path):
        return FakeBackend(tmp_path, divides=True, frame_seconds=0.001, token_seconds=0)

    @pytest.fixture
    def ref(self):
        return "fake"

    @pytest.fixture
    async def connect(self):
        spec, context = Network().spec("a"), TransportContext(key=bytes(32), secret=bytes)

        async def in_memory():
            links = await transport.connect(*transport.addresses()), await transport.accept()
            return tuple(map(spec.wiring.strip, links))

        async with spec.open(context) as transport:
            yield in_memory


def whole(backend):
    return backend.stage(backend.model(), range(backend.layers), OPTIONS, Hardware(threads=1))


@pytest.mark.anyio
async def test_a_stage_agrees_with_the_oracle(tmp_path):
    backend = FakeBackend(tmp_path)
    answer = backend.plain("hello", GREEDY, 40)
    window = Window(0, 0, 0, [*b"hello", *answer[:-1]], 40, Opening(GREEDY, b"", ()))
    async with whole(backend) as stage:
        assert (await stage.run([window], b"")).outcomes[0].tokens == answer


def test_the_first_token_of_a_long_prompt_still_changes_the_answer(tmp_path):
    backend, rest = FakeBackend(tmp_path), "the same words " * 20
    assert backend.plain("1" + rest, GREEDY, 60) != backend.plain("2" + rest, GREEDY, 60)


@pytest.mark.anyio
async def test_past_its_rewind_limit_only_a_checkpoint_that_is_still_valid_will_do(tmp_path):
    async with whole(FakeBackend(tmp_path, rewind=2, pipelined=False)) as stage:
        await stage.run([Window(0, 0, 0, b"abcd", checkpoint=0)], b"")
        await stage.run([Window(0, 0, 4, b"efgh", checkpoint=1)], b"")
        await stage.run([Window(0, 0, 8, b"ijkl")], b"")
        with pytest.raises(StageError, match="rewinds"):
            await stage.run([Window(0, 1, 9, b"x")], b"")
        await stage.run([Window(0, 1, 4, b"EFGHIJKL")], b"")
        with pytest.raises(StageError, match="rewinds"):
            await stage.run([Window(0, 2, 8, b"x")], b"")
