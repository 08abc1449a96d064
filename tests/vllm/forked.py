"""vLLM in processes of its own, forked from a server that has done its imports once.

Each start is a new process that shares nothing with the last but the imported code.
"""

import functools
import json
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

from command import WITH_ANY_VLLM
from vllm_server import REWARM, VLLM, Server, kill_group

_PRELOADED = ["preloaded", "vllm.entrypoints.cli.serve", "vllm.entrypoints.cli.benchmark.main"]
_PRINT_CALL = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"


@functools.cache
def _fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        multiprocessing.forkserver.ensure_running()
    return context


class Child:
    """`function(*arguments)` in a new session, with as much of `Popen` as `Server` needs."""

    def __init__(self, env, log_path, function, *arguments):
        ours, theirs = multiprocessing.Pipe()
        call = (theirs, env, log_path, function, arguments)
        self._process = _fork_server().Process(target=_enter, args=call)
        self._process.start()
        theirs.close()
        self.pid = ours.recv()

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()


def _enter(parent, env, log_path, function, arguments):
    from vllm import envs

    os.setsid()
    parent.send(os.getpid())
    with open(log_path, "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    # A tracker of its own, which is killed with it. The tests' would report its shared memory.
    multiprocessing.resource_tracker._resource_tracker._fd = None
    # On a CPU vLLM insists on spawning, for the sake of libraries that it preloads for speed.
    envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
    function(*arguments)


class ForkedServer(Server):
    """A `Server` for commands that begin with `REWARM` or `VLLM`."""

    def __exit__(self, *error):
        print(self.log)  # pytest shows it if the test fails.
        super().__exit__(*error)

    def _launch(self, command, env):
        if tuple(command[: len(REWARM)]) == REWARM:
            arguments, env = self._what_rewarm_runs(command[len(REWARM) - 1 :], env)
        else:
            assert tuple(command[: len(VLLM)]) == VLLM
            arguments = command[len(VLLM) - 1 :]
        return Child(env, self._log, _run_vllm, arguments)

    def _what_rewarm_runs(self, arguments, env):
        """The arguments and environment with which the real command calls `vllm`."""
        stand_in = Path(self._scratch.name, "vllm")
        stand_in.write_text(f"#!{sys.executable}\n{_PRINT_CALL}\n")
        stand_in.chmod(0o755)
        path = os.pathsep.join([self._scratch.name, env["PATH"]])
        with self._log.open("ab") as log:
            command = [*WITH_ANY_VLLM, *arguments]
            done = subprocess.run(
                command, env=env | {"PATH": path}, stdout=subprocess.PIPE, stderr=log
            )
        assert done.returncode == 0, self.log
        arguments, changed = json.loads(done.stdout)
        return arguments, changed | {"PATH": env["PATH"]}


def _run_vllm(arguments):
    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", *arguments]
    main()


class ForkedEngine:
    """An `Engine` in a new process, which is killed with its workers at the end of `with`.

    `prepare` runs there first.
    """

    def __init__(self, *arguments, prepare=None, env=None, **options):
        self._scratch = tempfile.TemporaryDirectory(prefix="rewarm-")
        self._log = Path(self._scratch.name, "log")
        self._pipe, theirs = multiprocessing.Pipe()
        env = {**os.environ, "TMPDIR": self._scratch.name, **(env or {})}
        self._child = Child(env, self._log, _run_engine, theirs, prepare, arguments, options)
        theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill_group(self._child)
        print(self.log)
        self._scratch.cleanup()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def __getattr__(self, method):
        def call(*arguments, **options):
            self._pipe.send((method, arguments, options))
            error, result = self._pipe.recv()
            assert error is None, error
            return result

        return call


def _run_engine(pipe, prepare, arguments, options):
    from engines import Engine

    try:
        if prepare is not None:
            prepare()
        engine = Engine(*arguments, **options)
        while True:
            method, arguments, options = pipe.recv()
            pipe.send((None, getattr(engine, method)(*arguments, **options)))
    except Exception:
        pipe.send((traceback.format_exc(), None))
        pipe.recv()  # The call that will read that.
