"""The package builds itself for the torch at hand, and C++ projects can use the library."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from harness import CPP_BUILD, ROOT, messages, parse, python, run
from torch_simple_trace import _build

TORCH_PREFIX = torch.utils.cmake_prefix_path


def test_pip_is_never_asked_for_torch():
    assert not importlib.metadata.requires("torch-simple-trace")


def test_eight_processes_share_one_build(tmp_path):
    compiler = tmp_path / "counting-c++"
    compiler.write_text('#!/bin/sh\necho built >> builds.log\nexec c++ "$@" -O0\n')
    compiler.chmod(0o755)
    environment = os.environ | {
        "SIMPLE_TRACE": "1",
        "XDG_CACHE_HOME": str(tmp_path / "ein Cache ü"),
        "CXX": str(compiler),
    }
    command = [sys.executable, "-c", "import torch; torch.ones(1)"]
    starts = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(8)]
    assert all(parse(start.communicate()[0].decode()) for start in starts)
    assert Path("builds.log").read_text() == "built\n"


def test_without_a_compiler_one_line_says_what_to_run(tmp_path):
    environment = {"XDG_CACHE_HOME": str(tmp_path), "CXX": "no-such-compiler"}
    done = python("import torch; print(torch.ones(1))", trace="1", env=environment)
    assert done.stdout == "tensor([1.])\n"
    assert len(messages(done)) == 1 and done.stderr.endswith("-m torch_simple_trace build\n")


def test_another_build_of_torch_gets_another_library(tmp_path):
    real = Path(torch.__file__).parent
    (tmp_path / "lib").symlink_to(real / "lib")
    shutil.copy(real / "version.py", tmp_path)
    assert _build._fingerprint(tmp_path) == _build._fingerprint(real)
    (tmp_path / "version.py").write_text("__version__ = '9.0.0'")
    assert _build._fingerprint(tmp_path) != _build._fingerprint(real)


def test_find_package_after_install(tmp_path):
    run("cmake", "--install", CPP_BUILD, "--prefix", "prefix")
    configure = "cmake", "-S", ROOT / "examples/cpp", "-B"
    run(*configure, "build", f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'};{TORCH_PREFIX}")
    run("cmake", "--build", "build")
    assert parse(run("build/guard_example").stdout)[0].op == "aten::mm"

    newer = tmp_path / "newer-torch"
    for name in "lib/libtorch_cpu.so", "include/torch/headeronly/version.h":
        (newer / name).parent.mkdir(parents=True)
        (newer / name).write_text('#define TORCH_VERSION "9.0.0"')
    done = run(*configure, "stale", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix;{newer}", check=False)
    assert done.returncode != 0 and "was built for torch" in done.stderr


def test_add_subdirectory():
    Path("CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(user CXX)
        add_subdirectory("{ROOT}" simple_trace)
        add_executable(user "{ROOT}/tests/cpp/with_torch/unaware_program.cpp")
        target_link_libraries(user PRIVATE simple_trace::simple_trace)
    """)
    run("cmake", "-S", ".", "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={TORCH_PREFIX}")
    run("cmake", "--build", "build", "--target", "user", "--parallel", "2")
    assert parse(run("build/user", trace="1").stdout)[0].op == "aten::ones"
