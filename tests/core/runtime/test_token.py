import base64
import zlib
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagemesh import UsageError
from stagemesh.runtime.peers.token import MAX_LENGTH, MeshSecret, Token, parse_token

TOKEN = Token(MeshSecret(b"mesh-id1", 3, bytes(range(32))), ("tcp",), ("tcp://10.0.0.2:9338",))
TEXT = TOKEN.encode()
seeded = settings(derandomize=True, deadline=None, database=None)


def wrap(payload):
    return "mesh1-" + base64.b32encode(zlib.compress(payload)).decode()


def test_version_1_is_a_fixed_format():
    payload = b"\x93\x93\xc4\x08mesh-id1\x03\xc4\x20" + bytes(range(32))
    assert parse_token(wrap(payload + b"\x91\xa3tcp\x91\xb3tcp://10.0.0.2:9338")) == TOKEN


@seeded
@given(st.lists(st.text(max_size=60), max_size=8))
def test_a_token_is_one_word_that_reads_back(addresses):
    token = Token(MeshSecret.new(), ("quic",), tuple(addresses))
    assert token.encode().replace("-", "").isalnum()
    assert parse_token(token.encode()) == token


@pytest.mark.parametrize(
    "text", [f"\ufeff{TEXT}\r\n", f"\n\n  {TEXT}\t", TEXT.upper(), f"{TEXT[:70]}\r\n{TEXT[70:]}"]
)
def test_saving_or_wrapping_a_token_does_not_change_it(text):
    assert parse_token(text) == TOKEN


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "does not start with `mesh1-`"),
        ("hunter2", "does not start with `mesh1-`"),
        (TEXT[:-9], "cut short or mistyped"),
        (TEXT + TEXT, "cut short or mistyped"),
        (TEXT.replace("mesh1", "mesh2"), "cut short or mistyped"),
        (TEXT.replace("mesh1", "mesh3"), "version 3.*Upgrade"),
        pytest.param("mesh1-" + "a" * MAX_LENGTH, "longer than", id="long"),
    ],
)
def test_a_bad_token_is_refused_with_the_cause_and_is_not_repeated(text, cause):
    with pytest.raises(UsageError, match=cause) as raised:
        parse_token(text)
    assert TEXT[10:30] not in str(raised.value)


def test_no_single_typo_gives_another_token():
    for at in range(len(TEXT)):
        for letter in "a7q":
            with suppress(UsageError):
                assert parse_token(TEXT[:at] + letter + TEXT[at + 1 :]) == TOKEN


values = st.recursive(st.none() | st.integers(-5, 5) | st.text() | st.binary(), st.lists)


@seeded
@given(
    st.text()
    | st.text().map("mesh1-".__add__)
    | st.binary().map(wrap)
    | values.map(msgspec.msgpack.encode).map(wrap)
)
def test_arbitrary_input_is_a_usage_error(text):
    with pytest.raises(UsageError):
        parse_token(text)


def test_the_secret_stays_out_of_logs():
    ticket = TOKEN.ticket
    for secret in TOKEN.admits.secret, ticket.seed, ticket.mesh.door:
        assert repr(secret) not in repr((TOKEN, ticket))
