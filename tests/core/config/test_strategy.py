import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from core.config.proposers import PLUGINS
from stagemesh import UsageError
from stagemesh.config.strategy import resolve_strategy
from stagemesh.runtime.plugins import Installed, Plugins


def model(keys, defaults=""):
    return (
        f"[defaults.speculative]\n{defaults}\n[[models]]\nmodel = 'm'\n[models.speculative]\n{keys}"
    )


@pytest.mark.parametrize(
    ("table", "proposer", "native", "bounds"),
    [
        ({}, "suffix", False, (5, 32)),
        ({"strategy": "ngram"}, "suffix", False, (5, 32)),
        ({"strategy": "NGram-Cache"}, "cache", False, (2, 4)),
        ({"strategy": "suffix", "ngram_proposer": "ngram-suffix"}, "suffix", False, (5, 32)),
        ({"strategy": "mine"}, "mine", False, (0, 0)),
        ({"strategy": "draft", "draft_model": "small"}, "draft", False, (0, 0)),
        ({"strategy": "mtp"}, "mtp", True, (0, 0)),
        ({"strategy": "mtp", "ngram_proposer": "cache"}, "cache", True, (2, 4)),
        ({"strategy": "mtp", "ngram_max": 4}, "cache", True, (2, 4)),
        ({"strategy": "native-mtp+ngram-suffix"}, "suffix", True, (5, 32)),
        ({"ngram_proposer": "cache"}, "cache", False, (2, 4)),
        ({"ngram_min": 1, "ngram_max": 4}, "cache", False, (1, 4)),
        ({"ngram_max": 5}, "suffix", False, (5, 5)),
        ({"strategy": "suffix", "ngram_max": 4}, "suffix", False, (4, 4)),
        ({"ngram_min": 40}, "suffix", False, (40, 40)),
    ],
)
def test_a_table_resolves_to_a_proposer_and_its_bounds(table, proposer, native, bounds):
    found = resolve_strategy(table, PLUGINS)
    assert (
        (found.proposer or found.sources[-1]).name,
        bool(found.attached) and not found.auto,
    ) == (proposer, native)
    assert (found.ngram_min, found.ngram_max) == bounds
    assert found.auto == ("strategy" not in table)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            "strategy = 'cache'\nngram_max = 8",
            "models[0].speculative.ngram_max is 8, but the cache proposer matches at most 4 "
            'tokens. Use ngram_proposer = "suffix" or lower it.',
        ),
        ("strategy = 'suffix'\nngram_min = 2", "matches at least 3 tokens"),
        ("ngram_max = 65", "at most 64 tokens. Lower it."),
        ("ngram_min = 9\nngram_max = 8", "ngram_min is 9, which is more than"),
        ("strategy = 'sufix'", "'sufix', which is not installed. Did you mean suffix?"),
        ("strategy = 'native-mtp+'", "not installed"),
        ("strategy = 'suffix'\nngram_proposer = 'cache'", "cache contradicts it"),
        ("ngram_proposer = 'mtp'", "Make that the strategy"),
        ("strategy = 'draft'", "needs a model"),
        ("strategy = 'suffix'\ndraft_model = 'small'", "draft_model has no effect"),
        ("strategy = 'cache+suffix'", 'Use "auto" to combine'),
        ("strategy = 'mine'\nngram_min = 4", "ngram_min has no effect"),
        ("strategy = 'suffix'\nextension_max_tokens = 4", "extension_max_tokens has no effect"),
        ("verify_window_pipeline_depth = 65", "from 1 to 64"),
        ("verify_window_min_tokens = 5\nverify_window_max_tokens = 4", "more than"),
        ("strategy = 'suffix'\nmode = 'cache'", "are one setting, but differ"),
    ],
)
def test_a_strategy_that_cannot_run_as_written_is_refused(read, keys, message):
    with pytest.raises(UsageError) as refusal:
        read(model(keys))
    assert message in str(refusal.value)


def test_auto_goes_by_what_proposers_declare_and_not_by_their_names():
    renamed = {f"my-{name}": replace(s, name=f"my-{name}") for name, s in PLUGINS.proposers.items()}
    plugins = Plugins(proposers=renamed)
    found = resolve_strategy({"draft_model": "small"}, plugins)
    chosen = [found.proposer, found.batch, *found.attached]
    assert [spec.name for spec in chosen] == ["my-suffix", "my-draft", "my-mtp"]
    assert resolve_strategy({"ngram_max": 3}, plugins).proposer.name == "my-cache"


def test_disabled_on_a_model_beats_ngram_settings_in_the_defaults(read):
    with capture_logs() as logs:
        settings = read(model("mode = 'disabled'", "ngram_proposer = 'suffix'\nngram_min = 4"))
    assert settings.models[0].strategy.proposer is None
    assert settings.defaults.strategy.ngram_min == 4
    assert not logs


def test_keys_beside_disabled_are_named_in_the_log(read):
    with capture_logs() as logs:
        read(model("strategy = 'disabled'\nngram_min = 4"))
    assert "turns off models[0].speculative.ngram_min" in logs[0]["event"]


@pytest.mark.parametrize("name", ["mine", "mtp"])
def test_a_strategy_overrides_inherited_keys_that_it_cannot_use(read, name):
    found = read(model(f"strategy = '{name}'", "ngram_min = 4")).models[0].strategy
    assert (found.sources[-1].name, found.ngram_min) == (name, 0)


def test_a_named_strategy_whose_plugin_is_broken_says_so_and_auto_goes_without():
    plugins = Plugins(installed=[Installed("suffix", "p 1", problem="ImportError: no numpy")])
    assert resolve_strategy({}, plugins).proposer is None
    with pytest.raises(UsageError, match="suffix plugin was skipped: ImportError: no numpy"):
        resolve_strategy({"strategy": "suffix"}, plugins)
