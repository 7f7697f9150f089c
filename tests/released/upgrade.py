"""A mesh that the last release formed is upgraded, one node at a time: `.ci/long upgrade`.

STAGEMESH_RELEASED names that release's `mesh`. Both releases run on the fake backend.
"""

import json
import os

from harness.lab import until


def peers(node):
    """Each one's problem, by name."""
    return {peer["name"]: peer["problem"] for peer in node.status()["peers"]}


def test_a_mesh_of_three_ends_whole_with_no_new_invitation(lab, fake, monkeypatch):
    flags = {"a": ("--model", "fake", "--split")}
    with monkeypatch.context() as released:
        released.setattr("harness.lab.MESH", (os.environ["STAGEMESH_RELEASED"],))
        nodes = {"a": lab.node("a", *flags["a"], env=fake)}
        token = lab.run("invite", "--state-dir", nodes["a"].state_dir).stdout.strip()
        nodes |= {name: lab.node(name, "--join", token, env=fake) for name in "bc"}
    assert token.startswith("mesh1-")
    until(lambda: all(len(peers(node)) == 2 for node in nodes.values()), "the mesh to form")
    ids = {node.status()["node"]["id"] for node in nodes.values()}
    text = nodes["a"].wait().chat("hello")["choices"][0]["message"]["content"]

    def is_as_expected(name):
        """Those of one release work together, and the newer say which to upgrade."""
        found = {key: problem.rpartition(". ")[2] for key, problem in peers(nodes[name]).items()}
        older = nodes.keys() - upgraded
        if name in older:
            return found == dict.fromkeys(older - {name}, "")
        return found == dict.fromkeys(upgraded - {name}, "") | {k: f"Upgrade {k}." for k in older}

    upgraded, flags["b"], flags["c"] = set(), ("--join", token), ()
    for name in "bac":
        nodes[name].kill()
        nodes[name].start(*flags[name], env=fake).wait("/health")
        upgraded.add(name)
        until(lambda: all(map(is_as_expected, nodes)), f"the mesh with {name} upgraded", 600)

    for node in nodes.values():
        members = json.loads(lab.run("members", "--url", node.url, "--json").stdout)
        assert {(m["id"], m["role"], m["connected"]) for m in members} == {
            (each, "owner", True) for each in ids
        }
        assert node.wait().chat("hello")["choices"][0]["message"]["content"] == text
    late = lab.node("d", "--join", token, env=fake)
    until(lambda: len(peers(late)) == 3, "the old token to admit a fourth")
