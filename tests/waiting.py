"""Waiting for what another thread or process does."""

import time

# Longer than every deadline of the engine, so only a hang reaches it.
PATIENCE_SECONDS = 120


def until(condition):
    """What `condition` returns, once that is true."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found
