"""Network namespaces with no route out, for whatever multicasts or must be cut off."""

import subprocess

import pytest

from harness.programs import require


def require_namespaces(firewall=False):
    """A kernel may give an ordinary user no namespace, or one in which little is allowed."""
    require("ip", "nsenter", "unshare", *["nft"] * firewall)
    script = "ip link add type veth; ip link add type bridge" + "; nft add table ip a" * firewall
    tried = subprocess.run(["unshare", "-rn", "sh", "-ec", script], capture_output=True, text=True)
    if tried.returncode:
        pytest.skip(f"needs root, or network namespaces for this user: {tried.stderr.strip()}")


class Host:
    """A namespace that lasts until its standard input closes. `prefix` runs a command in it."""

    def __init__(self, unshare):
        command = [*unshare, "sh", "-c", "ip link set lo up && echo && exec cat"]
        self.keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.keeper.stdout.readline()
        self.prefix = ["nsenter", "-U", "-n", "--preserve-credentials", f"-t{self.keeper.pid}"]

    def run(self, script):
        subprocess.run([*self.prefix, "sh", "-ec", script], check=True)


class Lan:
    """Hosts on one bridge."""

    def __init__(self):
        require_namespaces()
        self.switch = Host(["unshare", "-rn"])
        self.switch.run("ip link add name lan type bridge mcast_snooping 0; ip link set lan up")
        self.hosts = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in (*self.hosts, self.switch):
            host.keeper.communicate()

    def unplugged(self):
        self.hosts.append(Host([*self.switch.prefix, "unshare", "-n"]))
        return self.hosts[-1]

    def host(self):
        host = self.unplugged()
        host.ip, host.port = f"10.77.0.{len(self.hosts)}", f"port{len(self.hosts)}"
        self.switch.run(
            f"ip link add name {host.port} type veth peer name eth0 netns {host.keeper.pid}\n"
            f"ip link set {host.port} master lan up"
        )
        host.run(f"ip addr add {host.ip}/24 dev eth0; ip link set eth0 up")
        return host

    def behind_nat(self):
        """A host that can dial the others, and that none of them has a route to."""
        require_namespaces(firewall=True)
        router, host = self.host(), self.unplugged()
        router.run(
            f"ip link add name inside type veth peer name eth0 netns {host.keeper.pid}\n"
            "ip addr add 192.168.77.1/24 dev inside; ip link set inside up\n"
            "echo 1 > /proc/sys/net/ipv4/ip_forward\n"
            "nft 'add table ip nat; add chain nat out { type nat hook postrouting priority 100; }"
            "; add rule ip nat out oifname eth0 masquerade'"
        )
        host.run(
            "ip addr add 192.168.77.2/24 dev eth0; ip link set eth0 up\n"
            "ip route add 10.77.0.0/24 via 192.168.77.1"
        )
        return host
