"""Watches a job's processes from outside."""

import ipaddress
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from .jobs import user_environment


class Watched(NamedTuple):
    code: int
    errors: str
    addresses: set
    processes: set


def _hear_signals():
    """A shell's background jobs ignore these, and pass that on."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def watch(command, when=lambda: False, then=None, cwd=None, **environment):
    """Run a job in its own process group, noting its processes and their sockets.

    Once `when()` holds, `then` is called with the job's first process.
    """
    addresses, processes = set(), set()
    with tempfile.TemporaryFile("w+") as errors:
        options = {"env": user_environment(**environment), "cwd": cwd, "stderr": errors}
        job = psutil.Popen(command, start_new_session=True, preexec_fn=_hear_signals, **options)
        try:
            while job.poll() is None:
                with suppress(psutil.Error):
                    processes.update([job, *job.children(recursive=True)])
                for process in processes:
                    with suppress(psutil.Error):
                        ends = [(x.laddr, x.raddr) for x in process.net_connections("inet")]
                        addresses.update(end.ip for pair in ends for end in pair if end)
                if then and when():
                    then(job)
                    then = None
                time.sleep(0.2)
        finally:
            if job.poll() is None:
                job.kill()
        errors.seek(0)
        print(text := errors.read())
    return Watched(job.returncode, text, addresses, processes)


def steps_logged(folder):
    path = folder / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def files_with(text, *folders):
    """The files below the folders that hold the text."""
    found = []
    for path in (x for folder in folders for x in Path(folder).rglob("*") if x.is_file()):
        with suppress(FileNotFoundError):
            found += [path] * (text.encode() in path.read_bytes())
    return found


def assert_loopback(addresses):
    assert addresses
    for address in addresses:
        assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def alive(processes, after_s=0):
    """The command lines of those that have not ended in that time."""
    deadline = time.monotonic() + after_s
    while True:
        found = []
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process.cmdline())
        if not found or time.monotonic() >= deadline:
            return found
        time.sleep(0.5)
