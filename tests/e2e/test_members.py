"""Inviting and removing, by the commands, with real processes."""

import json

from harness.lab import until


def test_a_worker_is_invited_and_removed_and_older_tokens_are_voided(lab, fake, mesh):
    owner = lab.node("a", "--model", "fake", "--split", env=fake)
    folder, url = ("--state-dir", owner.state_dir), ("--url", owner.url)
    token = mesh("invite", *folder, "--role", "worker", "--expires", "1h", "--uses", 1).out
    worker = lab.node("w", "--join", token, env=fake)
    assert [stage["node"] for stage in owner.wait().status()["models"][0]["stages"]] == ["a", "w"]
    listed = json.loads(mesh("members", *folder, "--json").out)
    assert [(each["name"], each["role"]) for each in listed] == [("a", "owner"), ("w", "worker")]
    assert "is a worker" in mesh("invite", "--state-dir", worker.state_dir).err
    assert mesh("remove", "a", "--url", worker.url).code == 2
    assert "is not at" in mesh("remove", "w", *folder, "--url", worker.url).err
    assert mesh("remove", "..", *url).err.count("No member has the name") == 1

    assert "is removed" in mesh("remove", "w", *url).out
    assert not owner.status()["peers"]
    until(lambda: "has been removed" in worker.log(), "the worker to be told")

    older = owner.http("POST", "/api/invitations", json={"role": "client"}).json()["token"]
    assert mesh("invite", *folder, "--rotate").code == 0
    late = lab.start("c", "--join", older, command="client")
    assert (late.process.wait(), "made void" in late.log()) == (2, True)
