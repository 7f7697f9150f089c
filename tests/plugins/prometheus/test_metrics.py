from prometheus_client.parser import text_string_to_metric_families

from harness.lab import until
from stagemesh import Counters, ModelStatus, NodeStatus, RequestEnded, Status
from stagemesh_prometheus.metrics import GONE_SECONDS, MAX_MODELS, Metrics


def samples(text, name):
    families = text_string_to_metric_families(text)
    return [s for family in families for s in family.samples if s.name == f"stagemesh_{name}"]


def total(text, name):
    return sum(sample.value for sample in samples(text, name))


def status_of(*models):
    return Status(
        node=NodeStatus(id="0", name="a", version="0"), peers=(), models=models, ready=True
    )


def test_a_request_to_a_real_split_is_counted(split):
    def scrape():
        return split.http("GET", "/metrics").raise_for_status().text

    before = scrape()
    answer = split.chat("Repeat this: marmalade, walnut, pepper, marmalade, walnut, pepper.")
    count = "token_seconds_count"
    after = until(lambda: total(text := scrape(), count) > total(before, count) and text)

    def grown(name):
        return total(after, name) - total(before, name)

    assert grown("generated_tokens_total") == answer["usage"]["completion_tokens"]
    assert grown("accepted_tokens_total") == answer["timings"]["draft_n_accepted"]
    assert grown("first_token_seconds_sum") > 0
    assert samples(after, "drafted_tokens_total")[0].labels["proposer"] == "suffix"
    busy = samples(after, "stage_busy_seconds_total")
    assert [(s.labels["node"], s.value > 0) for s in busy] == [("a", True), ("b", True)]
    assert total(after, "peer_rtt_seconds") > 0
    assert "marmalade" not in after + split.log()


def test_an_awkward_name_stays_one_label():
    name, metrics = 'a"} 1\nb\\', Metrics()
    ended = RequestEnded(model=name, request="r", start=0, seconds=1, outcome="cancelled")
    metrics.record([ended])
    text = metrics.render(status_of()).decode()
    (sample,) = samples(text, "requests_total")
    assert sample.labels == {"model": name, "outcome": "cancelled"}


def test_only_a_models_head_reports_it_even_if_another_has_its_name():
    own, other = (
        ModelStatus(
            id="m",
            state="ready",
            head="a",
            head_id=head,
            queued_requests=n,
            counters=Counters(failovers=n),
        )
        for head, n in (("0", 2), ("1", 5))
    )
    text = Metrics().render(status_of(other, own)).decode()
    assert (total(text, "queued_requests"), total(text, "failovers_total")) == (2, 2)


def end(metrics, *models):
    about = {"request": "r", "start": 0, "seconds": 1, "outcome": "stop", "first_token_seconds": 1}
    metrics.record([RequestEnded(model=model, **about) for model in models])


def test_a_models_series_end_a_while_after_it_has_gone():
    now = 0
    metrics, status = (
        Metrics(lambda: now),
        status_of(ModelStatus(id="idle", state="ready", head="a")),
    )
    end(metrics, "idle", "unloaded")
    now = GONE_SECONDS
    assert total(metrics.render(status).decode(), "requests_total") == 2
    now += 1
    text = metrics.render(status).decode()
    assert (total(text, "requests_total"), "unloaded" in text) == (1, False)


def test_series_are_bounded_where_nothing_scrapes():
    end(metrics := Metrics(), *map(str, range(MAX_MODELS + 10)))
    assert metrics.render(status_of()).count(b"\nstagemesh_requests_total{") == MAX_MODELS
