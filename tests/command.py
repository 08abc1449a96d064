"""Runs the `rewarm` command."""

import json
import subprocess
import sys

# `python -m rewarm` prefers its own environment's vLLM. This takes the first on the PATH.
WITH_ANY_VLLM = (
    sys.executable,
    "-c",
    "import signal, sys, rewarm._native as native\n"
    "signal.signal(signal.SIGINT, signal.SIG_DFL)\n"
    "sys.exit(native.run_command(sys.argv))",
)


def run(*arguments, status=0):
    """What it printed: its result, or else its error."""
    words = [sys.executable, "-m", "rewarm", *map(str, arguments)]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout if done.stdout and status != 2 else done.stderr


def report(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status))
