"""The library that `make build` has made, in a scratch prefix, and programs built on it."""

import functools
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# At a random address, GCC 12's sanitizer crashes on kernels that randomise with more bits.
SANITIZED = ["-g", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-no-pie"]
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
LENIENT = ["-Wno-unused-parameter", "-Wno-missing-field-initializers"]


@pytest.fixture(autouse=True)
def no_preload(clean_environment, monkeypatch):
    """Importing vLLM sets this, and AddressSanitizer has to be loaded first."""
    monkeypatch.delenv("LD_PRELOAD", raising=False)


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    if shutil.which("pkg-config") is None:
        pytest.skip("pkg-config is not installed")
    prefix = tmp_path_factory.mktemp("c") / "a prefix"
    built = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
    environment = os.environ | {"PREFIX": str(prefix), "LIBDIR": "", "DESTDIR": ""}
    subprocess.run([ROOT / "ffi" / "install", built], env=environment, check=True)
    yield prefix
    shutil.rmtree(prefix.parent)


@pytest.fixture(scope="session")
def pkg_config(prefix):
    def ask(*options):
        environment = os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib" / "pkgconfig")}
        command = ["pkg-config", *options, "rewarm"]
        return shlex.split(subprocess.check_output(command, env=environment, text=True))

    return ask


@pytest.fixture(scope="session")
def program(prefix, pkg_config):
    """Builds a source file under the sanitizers, once."""

    @functools.cache
    def build(source):
        source = Path(__file__).parent / source
        compiler = ["c++", "-std=c++17"] if source.suffix == ".cpp" else ["cc", "-std=c11"]
        output = prefix.parent / source.stem
        flags = [*SANITIZED, *STRICT, *LENIENT, "-pthread", f"-Wl,-rpath,{prefix / 'lib'}"]
        libraries = pkg_config("--cflags", "--libs")
        subprocess.run([*compiler, *flags, source, *libraries, "-o", output], check=True)
        return output

    return build


@pytest.fixture(scope="session")
def leak_report(program, tmp_path_factory):
    """What the sanitizer says of a program that leaks, or None where it may not trace threads."""
    command = [program("blocks.c"), "leak", tmp_path_factory.mktemp("leak")]
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=1", "LD_PRELOAD": ""}
    said = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    return None if "LeakSanitizer has encountered a fatal error" in said else said


@pytest.fixture
def run(program, leak_report, tmp_path):
    """Runs a scenario on the store `tmp_path / "store"`, and returns what it printed."""

    def run(source, scenario, *arguments):
        command = [program(source), scenario, tmp_path / "store", *arguments]
        environment = os.environ | {"ASAN_OPTIONS": f"detect_leaks={int(leak_report is not None)}"}
        done = subprocess.run(command, env=environment, capture_output=True, timeout=300)
        assert done.returncode == 0, done.stderr.decode(errors="replace")
        assert b"panicked" not in done.stderr, done.stderr.decode(errors="replace")
        return done.stdout

    return run
