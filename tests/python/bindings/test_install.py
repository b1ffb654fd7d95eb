"""The package builds itself for the torch at hand, and C++ projects can use the library."""

import fcntl
import gzip
import importlib.metadata
import os
import shutil
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch_simple_trace as st
from harness import CPP_BUILD, ROOT, interpreter, long_limit, messages, parse, python, run, sampled
from torch_simple_trace import _build

TORCH_PREFIX = torch.utils.cmake_prefix_path


@pytest.mark.quick
def test_pip_is_never_asked_for_torch():
    assert importlib.metadata.requires("torch-simple-trace") == ["nanoarrow>=0.7"]


@long_limit
@pytest.mark.parametrize("way", sampled(["copy", "compile"], ci=["copy"]))
def test_eight_processes_share_one_build(tmp_path, way):
    build, warm = {
        "copy": (f'sleep 2; for last; do :; done; cp "{_build.library()}" "$last"', "torch"),
        "compile": ('exec c++ "$@" -O0', None),
    }[way]
    compiler = tmp_path / "counting-c++"
    compiler.write_text(f"#!/bin/sh\necho built >> builds.log\n{build}\n")
    compiler.chmod(0o755)
    environment = os.environ | {
        "SIMPLE_TRACE": "1",
        "XDG_CACHE_HOME": str(tmp_path / "ein Cache ü"),
        "CXX": str(compiler),
    }
    command = [interpreter(warm), "-c", "import torch; torch.ones(1)"]
    starts = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(8)]
    assert all(parse(start.communicate()[0].decode()) for start in starts)
    assert Path("builds.log").read_text() == "built\n"


def test_without_a_compiler_one_line_says_what_to_run(tmp_path):
    environment = {"XDG_CACHE_HOME": str(tmp_path), "CXX": "no-such-compiler"}
    done = python("import torch; print(torch.ones(1))", trace="1", env=environment, warm="torch")
    assert done.stdout == "tensor([1.])\n"
    assert len(messages(done)) == 1 and done.stderr.endswith("-m torch_simple_trace build\n")


@pytest.fixture
def copying_compiler(tmp_path, monkeypatch):
    """CXX becomes a script that waits for $TOGETHER builds to begin, then copies the library."""
    real = _build.library()
    compiler = tmp_path / "copying-c++"
    compiler.write_text(f"""#!/bin/sh
        touch began.$$; while [ $(ls began.* | wc -l) -lt ${{TOGETHER:-1}} ]; do sleep 0.01; done
        for last; do :; done; cp "{real}" "$last"
    """)
    compiler.chmod(0o755)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return real.read_bytes()


@pytest.mark.quick
def test_a_cut_or_damaged_library_is_built_again(copying_compiler):
    built = _build.library()
    whole = built.read_bytes()
    for spoilt in b"", whole[:5000], whole[:9000] + bytes([whole[9000] ^ 1]) + whole[9001:]:
        built.write_bytes(spoilt)
        assert _build.library().read_bytes() == whole
    assert _build.library() == built and len(list(Path().glob("began.*"))) == 4


@pytest.mark.quick
def test_two_hosts_whose_locks_do_not_meet_both_get_a_library(copying_compiler, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *arguments: None)
    monkeypatch.setenv("TOGETHER", "2")
    with ThreadPoolExecutor(2) as hosts:
        first, second = hosts.map(lambda _: _build.library(), range(2))
    assert first == second and first.read_bytes().startswith(copying_compiler)
    assert sorted(path.name for path in first.parent.iterdir()) == [first.name, "lock"]


@pytest.mark.quick
@pytest.mark.parametrize("home", ["missing", "/proc"])  # not even root can write to /proc
def test_a_missing_or_read_only_home_still_works(copying_compiler, monkeypatch, tmp_path, home):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / home))
    built = _build.library()
    assert built.is_relative_to(tmp_path / "temporary") and not (tmp_path / "missing").exists()
    built.parents[1].chmod(0o777)
    with pytest.raises(RuntimeError, match="XDG_CACHE_HOME"):
        _build.library()


@pytest.mark.quick
def test_another_build_of_torch_gets_another_library(tmp_path):
    real = Path(torch.__file__).parent
    (tmp_path / "lib").symlink_to(real / "lib")
    shutil.copy(real / "version.py", tmp_path)
    assert _build._fingerprint(tmp_path) == _build._fingerprint(real)
    (tmp_path / "version.py").write_text("__version__ = '9.0.0'")
    assert _build._fingerprint(tmp_path) != _build._fingerprint(real)


@pytest.mark.quick
def test_a_ready_built_library_serves_one_commit_of_torch_on_any_accelerator(tmp_path, monkeypatch):
    real = Path(torch.__file__).parent
    about = (real / "version.py").read_text()

    def name_with(change):
        (tmp_path / "version.py").write_text(f"{about}\n{change}\n")
        return _build._ready_built_name(tmp_path)

    own = _build._ready_built_name(real)
    assert name_with("__version__ = __version__.partition('+')[0] + '+other'") == own
    for change in "git_version = 'Unknown'", "debug = True", "__version__ = '9.0.0'":
        assert name_with(change) != own

    (tmp_path / own).parent.mkdir(parents=True)
    (tmp_path / f"{own}.gz").write_bytes(gzip.compress(b"ready"))
    monkeypatch.setattr(_build, "_PACKAGE", tmp_path)
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert _build.library().read_bytes().startswith(b"ready")


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="Python has a GIL")
def test_a_free_threaded_python_gets_the_lock_back_only_when_it_is_traced():
    code = "import sys, torch; torch.ones(1); print(sys._is_gil_enabled())"
    assert python(code, trace="").stdout == "False\n"
    assert python(code, trace="nan").stdout == "True\n"
    refused = python(code, trace="nan", env={"PYTHON_GIL": "0"})
    assert refused.stdout == "False\n" and "PYTHON_GIL=0" in messages(refused)[0]


def cache_compilations_under(folder, monkeypatch):
    """With ccache, only what has changed is compiled again, wherever `folder` is this time."""
    monkeypatch.setenv("CMAKE_CXX_COMPILER_LAUNCHER", shutil.which("ccache") or "")
    monkeypatch.setenv("CCACHE_BASEDIR", str(folder))


@pytest.fixture
def build_in_checkout(monkeypatch):
    """An empty build folder from which the sources always have the same relative paths."""
    cache_compilations_under(ROOT, monkeypatch)
    with tempfile.TemporaryDirectory(prefix="subdirectory-", dir=ROOT / "build") as folder:
        yield Path(folder)


@long_limit
def test_find_package_after_install(tmp_path, monkeypatch):
    cache_compilations_under(tmp_path, monkeypatch)
    run("cmake", "--install", CPP_BUILD, "--prefix", "prefix")
    configure = "cmake", "-S", ROOT / "examples/cpp", "-B"
    run(*configure, "build", f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'};{TORCH_PREFIX}")
    run("cmake", "--build", "build", "--target", "guard_example")
    assert parse(run("build/guard_example").stdout)[0].op == "aten::mm"

    newer = tmp_path / "newer-torch"
    for name in "lib/libtorch_cpu.so", "include/torch/headeronly/version.h":
        (newer / name).parent.mkdir(parents=True)
        (newer / name).write_text('#define TORCH_VERSION "9.0.0"')
    done = run(*configure, "stale", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix;{newer}", check=False)
    assert done.returncode != 0 and "was built for torch" in done.stderr


@long_limit
def test_add_subdirectory(build_in_checkout):
    build = build_in_checkout
    Path("CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(user CXX)
        add_subdirectory("{ROOT}" simple_trace)
        add_executable(user "{ROOT}/tests/cpp/programs/unaware_program.cpp")
        target_link_libraries(user PRIVATE simple_trace::simple_trace)
    """)
    run("cmake", "-S", ".", "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={TORCH_PREFIX}")
    run("cmake", "--build", build, "--parallel", "2")
    run("cmake", "--install", build, "--prefix", "prefix")
    assert not list(build.rglob("simple-trace")) and not Path("prefix").exists()
    assert parse(run(build / "user", trace="1").stdout)[0].op == "aten::ones"


@long_limit
def test_the_pip_package_serves_an_extension_and_a_program_that_is_not_linked(
    tmp_path, monkeypatch
):
    cache_compilations_under(tmp_path, monkeypatch)
    Path("extension.cpp").write_text("""
        #include <ATen/ops/ones.h>
        #include <simple_trace/simple_trace.h>
        #include <thread>
        extern "C" void work() {
          const simple_trace::Scope scope{"native"};
          at::ones({3});
          std::thread([] { at::ones({4}); }).join();
        }
    """)
    Path("CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(user CXX)
        find_package(simple_trace 0.1 REQUIRED)
        add_library(extension MODULE extension.cpp)
        target_compile_options(extension PRIVATE -g1)
        target_link_libraries(extension PRIVATE simple_trace::simple_trace)
        add_executable(unlinked "{ROOT}/tests/cpp/programs/unaware_program.cpp")
        target_link_libraries(unlinked PRIVATE simple_trace::torch)
    """)
    run("cmake", "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={st.cmake_prefix_path}")
    run("cmake", "--build", "build")
    code = "import ctypes, torch; ctypes.CDLL('build/libextension.so').work()"
    assert messages(python(code, trace="output=run.trace", warm="torch")) == []
    places = [
        (c["module"], Path(c["file"]).name, c["line"])
        for c in st.load("run.trace")
        if c["op"] == "aten::ones"
    ]
    assert places == [("native", "script.py", 1), (None, "extension.cpp", 8)]

    Path("site-packages").mkdir()
    run("strip", "--strip-debug", "build/libextension.so", "-o", "site-packages/libextension.so")
    python(code.replace("build/", "site-packages/"), trace="output=run.trace", warm="torch")
    last = list(st.load("run.trace"))[-1]
    assert last["caller_file"] is None and last["line"] is None

    header = Path(st.cmake_prefix_path).parents[1] / "include/simple_trace/simple_trace.h"
    run("c++", "-std=c++17", "-fsyntax-only", "-x", "c++", header)

    assert parse(run("build/unlinked", trace="1").stdout) == []
    libraries = run(interpreter("torch"), "-m", "torch_simple_trace", "libraries").stdout.strip()
    for preload in libraries, str(CPP_BUILD / "csrc/libsimple_trace.so"):
        done = run("build/unlinked", trace="1", env={"LD_PRELOAD": preload})
        assert parse(done.stdout)[0].op == "aten::ones"
