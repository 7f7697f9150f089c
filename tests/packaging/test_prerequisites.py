"""How ./test gets the programs that tests start, with stand-ins for apt-get and sudo."""

import shutil
import subprocess
from pathlib import Path

import pytest

from harness import programs

ROOT = Path(__file__).parents[2]
APT = 'case $* in *absent) exit 100;; *install*) for last; do :; done; echo "$last" >>got;; esac'
SUDO = '[ "$1" = -n ] || echo "asked for a password" >>got; shift; '


@pytest.fixture
def run_test(tmp_path):
    """Runs a copy of ./test whose list is `listed`. Gives what was installed, and what it said."""

    def write(path, script):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / path).chmod(0o755)

    def run(listed, user, tools):
        for name, script in {"c++": "", "patch": "", "id": f"echo {user}", **tools}.items():
            write(f"bin/{name}", script)
        for name in ("dirname", "env", "grep"):
            (tmp_path / "bin" / name).symlink_to(shutil.which(name))
        write(".tox/tox/bin/python", 'echo "$@"')
        for path in ("test", "packaging/prerequisites.sh"):
            write(path, (ROOT / path).read_text())
        (tmp_path / "tests").mkdir()
        (tmp_path / "tests/programs.txt").write_text(f"# a comment\n{listed}\n")
        (tmp_path / "got").touch()
        options = {"cwd": tmp_path, "env": {"PATH": str(tmp_path / "bin")}, "text": True}
        ran = subprocess.run(["./test", "-x"], check=True, capture_output=True, **options)
        assert ran.stdout.endswith("-e tests -- -x\n")
        return (tmp_path / "got").read_text().split(), ran.stderr

    return run


@pytest.mark.parametrize("user", [0, 1000])
def test_it_installs_what_is_missing_though_one_package_cannot_be_had(run_test, user):
    tools = {"apt-get": APT} | ({"sudo": SUDO + 'exec "$@"'} if user else {})
    got, said = run_test("absent a\nhere other-name patch\nwanted w", user, tools)
    assert got == ["wanted"]
    assert "could not install: absent\n" in said


@pytest.mark.parametrize(
    ("user", "tools"),
    [(1000, {"apt-get": APT, "sudo": SUDO + "exit 1"}), (1000, {"apt-get": APT}), (0, {})],
    ids=["sudo wants a password", "no sudo", "no apt"],
)
def test_where_it_cannot_install_it_names_the_packages_and_goes_on(run_test, user, tools):
    got, said = run_test("wanted w", user, tools)
    assert got == []
    assert "missing: wanted\nThe tests that need them will be skipped." in said


def test_a_test_that_lacks_a_program_is_skipped_with_its_package(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "chromium-browser").touch(0o755)
    with pytest.raises(pytest.skip.Exception, match=r"apt-get install iproute2 nftables$"):
        programs.require("nft", "chromium", "ip")
