import shutil
import stat
import threading

import pytest

from stagemesh import UsageError
from stagemesh.runtime import records
from stagemesh.runtime.peers.state import open_state, read_state


def test_the_key_the_secret_and_the_members_outlast_a_restart(tmp_path):
    with open_state(tmp_path / "state") as first:
        first.remember(ports={"tcp": 4000}, members={"b": ("tcp://b:1",)})
    with open_state(tmp_path / "state") as second:
        assert (second.id, second.mesh, second.node) == (first.id, first.mesh, first.node)


def test_only_the_owner_can_read_the_secrets(tmp_path):
    with open_state(tmp_path) as state:
        state.hand(state.signed(state.roster.removal_of(None)))
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*.json")}
    assert modes == dict.fromkeys(["roster.json", "node.json", "handed.json"], 0o600)


def test_one_process_at_a_time(tmp_path):
    with open_state(tmp_path), pytest.raises(UsageError, match="in use by another node"):
        open_state(tmp_path).__enter__()


def test_a_running_node_outlives_its_folder(tmp_path):
    with open_state(tmp_path / "state") as state:
        mesh = state.mesh
        shutil.rmtree(tmp_path / "state")
        state.remember(addresses=("tcp://a:1",))
        assert (state.mesh, state.node.addresses) == (mesh, ("tcp://a:1",))


@pytest.mark.parametrize("name", ["node.json", "mesh.json", "roster.json", "handed.json"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [(b'{"version": 2}', "version 2.*Upgrade"), (b'{"ver', "damaged"), (b"\xff\xfe", "damaged")],
)
def test_a_file_that_cannot_be_read_is_named_and_kept(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name}.*{cause}"), open_state(tmp_path):
        pass
    assert (tmp_path / name).read_bytes() == content


def test_files_saved_on_windows_read_the_same(tmp_path):
    with open_state(tmp_path) as state:
        pass
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert (read_state(tmp_path).mesh, read_state(tmp_path).grant) == (state.mesh, state.grant)


def test_a_file_in_place_of_the_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"file cannot be used.*--state-dir"):
        open_state(tmp_path / "file").__enter__()


def test_a_running_node_does_not_wait_for_a_stalled_folder(tmp_path, monkeypatch):
    freed, write = threading.Event(), records.write
    with open_state(tmp_path) as state, state.in_the_background():
        monkeypatch.setattr(records, "write", lambda *given: freed.wait() and write(*given))
        state.remember(addresses=("tcp://a:1",))
        state.roster = state.roster.plus(records=[state.signed(state.roster.removal_of(None))])
        state.keep_roster()
        freed.set()
    stored = read_state(tmp_path)
    assert (stored.roster.removals, stored.node) == (state.roster.removals, state.node)
