"""Real servers and trainers in processes of their own."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time

import numpy as np

BATCHWELL = [sys.executable, "-m", "batchwell.cli"]
TRANSPORTS = {"shared": "shared-memory", "wire": "wire"}


def numbered(rows):
    """Arrays in which every value tells the row that it belongs to."""
    numbers = np.arange(rows)
    return {"x": (numbers[:, None] * 4 + np.arange(4)).astype(np.float32), "y": numbers}


class ServerProcess:
    """`batchwell serve ARGUMENTS`. A restart keeps the address."""

    def __init__(self, *arguments, listen="127.0.0.1:0", env=None, command=BATCHWELL, wait=True):
        self.address = listen
        self._arguments = arguments
        self._env = {**os.environ, **(env or {})}
        self._command = command
        self._stderr = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.start(wait=wait)

    def start(self, *arguments, wait=True):
        """Start it again, with other arguments if any are given."""
        self.process = subprocess.Popen(
            [*self._command, "serve", *map(str, arguments or self._arguments), "--listen", self.address],
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            text=True,
            env=self._env,
        )
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self):
        self.stdout = ""
        for line in self.process.stdout:
            self.stdout += line
            if line.startswith("ready on "):
                self.address = line.split()[-1]
                return
        raise AssertionError(f"the server ended with status {self.process.wait()}:\n{self.stderr}")

    @property
    def stderr(self):
        self._stderr.seek(0)
        return self._stderr.read()

    def stop(self, number=signal.SIGTERM):
        """Returns its exit status."""
        self.process.send_signal(number)
        self.process.stdout.close()
        return self.process.wait(30)

    def kill(self):
        self.stop(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.send_signal(signal.SIGCONT)
        try:
            self.stop()
        finally:
            self.process.kill()
            self._stderr.close()


def run_python(source, *arguments, env=None, timeout=180):
    """Run a script, from a file so that spawned children can import it. It must succeed."""
    with start_python(source, *arguments, env=env) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    assert process.returncode == 0, f"status {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, 0, stdout, stderr)


@contextlib.contextmanager
def start_python(source, *arguments, env=None):
    """A script's process with pipes. It and its children are killed at the end."""
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        script.write(textwrap.dedent(source))
        script.flush()
        with subprocess.Popen(
            [sys.executable, "-u", "-P", script.name, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env={**os.environ, **(env or {})},
            start_new_session=True,
        ) as process:
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def free_address():
    with socket.socket() as trial:
        trial.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{trial.getsockname()[1]}"


def eventually(condition, seconds=30):
    """Wait for a condition to be true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value
