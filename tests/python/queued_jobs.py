"""Runs programs/queued_job.py, and checks what it leaves."""

import os
import subprocess

from harness import PROGRAMS, findings, interpreter, line_of

SCRIPT = PROGRAMS / "queued_job.py"


def findings_of_job(*arguments, warm="torch"):
    """As a launcher does, it kills rank 1 when rank 0 has ended."""
    variables = os.environ | {"WORLD_SIZE": "2", "SIMPLE_TRACE": "output=run.trace"}

    def start(rank):
        words = [interpreter(warm), SCRIPT, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(words, env=variables | {"RANK": str(rank)}, **pipes)

    second = start(1)
    try:
        second.stdout.readline()  # it has got as far as it will
        start(0).communicate()
    finally:
        second.kill()
        second.communicate()
    return findings(".")


def line(mark):
    return line_of(f"# {mark}", SCRIPT)
