"""A pod without an image: its container's command, in namespaces of its own.

It has its own address, its volumes at their paths, its user id, and no other place to write. The
programs are this machine's.
"""

import os
import subprocess
import sys
from ipaddress import ip_address, ip_network
from pathlib import Path

from tests.cluster.harness import wait_for

IPV4, IPV6 = ip_network("10.77.0.0/24"), ip_network("fd77::/64")
GATEWAY = str(IPV4[1])
_BRIDGE = "pods"
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/ld.so.cache", "/etc/alternatives")


def _ip(*commands, inside=()):
    subprocess.run([*inside, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _add_address(network, number, link):
    # Without `nodad`, an IPv6 address is of no use for its first second.
    nodad = "nodad" if network.version == 6 else ""
    return f"address add {network[number]}/{network.prefixlen} dev {link} {nodad}"


def _hardware_address(number):
    """A neighbour that has cached an earlier one for this address would reach nobody."""
    return f"address 02:00:00:00:00:{number:02x}"


def _endpoint(text):
    """Of what `ss` prints: the address, as IPv4 if it is that, and the port."""
    host, _, port = text.rpartition(":")
    address = ip_address(host.strip("[]"))
    return str(getattr(address, "ipv4_mapped", None) or address), int(port)


def add_bridge():
    _ip(
        f"link add {_BRIDGE} {_hardware_address(1)} type bridge",
        *(_add_address(network, 1, _BRIDGE) for network in (IPV4, IPV6)),
        f"link set {_BRIDGE} up",
    )


def _program_folders():
    python = {sys.prefix, sys.base_prefix, str(Path(__file__).parents[2]), *sys.path}
    return [*_SYSTEM, *sorted(filter(os.path.isabs, python))]


class Sandbox:
    def __init__(self, network, number):
        """Besides loopback, it has one address, in `network`."""
        self.address = str(network[number])
        # It keeps the network while containers come and go, and ends with its pipe.
        self._pause = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        self.pid = self._pause.pid
        ours, its = (Path(f"/proc/{pid}/ns/net") for pid in ("self", self.pid))
        wait_for(lambda: its.readlink() != ours.readlink(), "a network namespace")
        self.enter = ("nsenter", f"--net={its}")
        peer = f"name eth0 {_hardware_address(number)} netns {self.pid}"
        _ip(
            f"link add pod{self.pid} type veth peer {peer}",
            f"link set pod{self.pid} master {_BRIDGE} up",
        )
        own = (_add_address(network, number, "eth0"), "link set eth0 up", "link set lo up")
        _ip(*own, inside=self.enter)

    def close(self):
        self._pause.communicate()

    def command(self, spec, hostname, mounts, env, words):
        """`mounts` has, for each path inside, the path outside and whether it is read-only."""
        user, (container,) = spec["securityContext"], spec["containers"]
        line = [*self.enter, "bwrap", "--die-with-parent", "--cap-drop", "ALL"]
        line += ["--unshare-user", "--uid", user["runAsUser"], "--gid", user["runAsGroup"]]
        line += ["--unshare-uts", "--hostname", hostname, "--proc", "/proc", "--dev", "/dev"]
        line += ["--unshare-pid", *([] if spec.get("shareProcessNamespace") else ["--as-pid-1"])]
        for inside, (outside, is_read_only) in mounts.items():
            line += ["--ro-bind" if is_read_only else "--bind", outside, inside]
        for folder in _program_folders():
            line += ["--ro-bind-try", folder, folder]
        if container["securityContext"]["readOnlyRootFilesystem"]:
            line += ["--remount-ro", "/"]
        line += ["--chdir", "/", "--clearenv"]
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        for name, value in ({"PATH": path} | env).items():
            line += ["--setenv", name, value]
        return [*line, "--", *words]

    def _sockets(self, state):
        """Each one's own end and its peer's."""
        command = [*self.enter, "ss", "-Hnt", "state", state]
        listing = subprocess.run(command, capture_output=True, text=True)
        assert listing.returncode == 0, listing.stderr
        return [line.split()[2:4] for line in listing.stdout.splitlines()]

    def listening_ports(self):
        return {int(own.rpartition(":")[2]) for own, _ in self._sockets("listening")}

    def connections(self):
        """Of each open connection: its own end and its peer's, as an address and a port."""
        return {tuple(map(_endpoint, ends)) for ends in self._sockets("established")}
