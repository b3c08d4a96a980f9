"""Machines made of namespaces: each has its own network, host names, boot id and socket folder.

The namespaces have no names. They last as long as their processes, so nothing collides and nothing is left behind.
"""

import contextlib
import os
import shutil
import subprocess
import uuid

import psutil

from tests.support import BATCHWELL, ServerProcess

_UNSHARE = ["unshare", "--net", "--mount"]


def why_not():
    """Why this machine cannot make nodes, if it cannot."""
    if missing := [tool for tool in ("unshare", "nsenter", "mount", "ip") if not shutil.which(tool)]:
        return f"{', '.join(missing)} must be installed"
    trial = subprocess.run([*_UNSHARE, "ip", "link", "add", "type", "veth"], capture_output=True, text=True)
    return f"making namespaces takes root: {trial.stderr.strip()}" if trial.returncode else None


class Node:
    def __init__(self, ip, folder, stack):
        self.ip, self._folder, self._stack = ip, folder, stack
        holder = subprocess.Popen(
            [*_UNSHARE, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        stack.enter_context(holder).stdout.readline()
        self.pid = holder.pid
        self._enter = ["nsenter", f"--target={self.pid}", "--net", "--mount"]

        sockets = folder / "sockets"  # one path on all nodes, and another file system on each
        sockets.mkdir(exist_ok=True)
        self.run("mount", "-t", "tmpfs", "tmpfs", sockets)
        self._replace("/proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")
        self._hosts = self._replace("/etc/hosts", "127.0.0.1 localhost\n")
        self._env = {"BATCHWELL_SOCKET_DIR": str(sockets), "BATCHWELL_TOKEN": "a-token"}

    def run(self, *command):
        subprocess.run([*self._enter, *map(str, command)], check=True)

    def set_hosts(self, hosts):
        """Pairs of a name and an address. Several for one name take RESOLV_MULTI=on."""
        self._hosts.write_text("".join(f"{ip} {name}\n" for name, ip in [("localhost", "127.0.0.1"), *hosts]))

    def serve(self, *arguments, listen="0.0.0.0:50051"):
        """A server that by default listens as the image's does. It may still be loading."""
        command = [*self._enter, *BATCHWELL]
        server = ServerProcess(*arguments, listen=listen, env=self._env, command=command, wait=False)
        return self._stack.enter_context(server)

    def start(self, *command, env):
        """A process whose `output()` is all that it has printed."""
        log = self._folder / f"{self.ip}.log"
        env = {**os.environ, **self._env, "GLOO_SOCKET_IFNAME": "eth0", "CUDA_VISIBLE_DEVICES": "", **env}
        with log.open("w") as file:
            process = psutil.Popen([*self._enter, *map(str, command)], env=env, stdout=file, stderr=file)
        process.output = log.read_text
        self._stack.callback(_end, process)
        return process

    def _replace(self, path, text):
        file = self._folder / f"{self.ip}-{os.path.basename(path)}"
        file.write_text(text)
        self.run("mount", "--bind", file, path)
        return file


@contextlib.contextmanager
def network_of(folder, ips):
    """Nodes on one switch, with no route to anywhere else."""
    with contextlib.ExitStack() as stack:
        switch, *nodes = (Node(ip, folder, stack) for ip in ("switch", *ips))
        switch.run("ip", "link", "add", "switch", "up", "type", "bridge")
        for number, node in enumerate(nodes):
            port = "ip", "link", "add", f"port{number}", "master", "switch", "up"
            switch.run(*port, "type", "veth", "peer", "name", "eth0", "netns", node.pid)
            node.run("ip", "address", "add", f"{node.ip}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                node.run("ip", "link", "set", link, "up")
        yield nodes


@contextlib.contextmanager
def two_nodes(folder):
    """They know the names that the manifests give."""
    with network_of(folder, ["10.213.0.1", "10.213.0.2"]) as nodes:
        for own, other in (nodes, nodes[::-1]):
            own.set_hosts([("trainer-0.trainer", nodes[0].ip), ("batchwell-local", own.ip), ("batchwell", other.ip)])
        yield nodes


def _end(process):
    """With its descendants, since torchrun gives each rank a session of its own."""
    if process.poll() is None:
        for each in (*process.children(recursive=True), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
