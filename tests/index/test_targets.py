"""The kernels on CPUs other than this one."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numba
import numpy as np
import pytest

from encdb.index import simd
from encdb.index.simd import dot4, load, lookup, store

x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 CPU")
AVX512 = {"avx2", "avx512f", "avx512bw", "avx512vl"}


def run_kernel_tests(setup="", **environment):
    folder = Path(__file__).parent
    names = ("test_kernels.py", "test_exact.py", "test_recall.py::test_default_recall[plain-l2]")
    tests = [str(folder / name) for name in names]
    code = f"import pytest\n{setup}\nraise SystemExit(pytest.main({['-q', '-p', 'no:cacheprovider', *tests]}))"
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_the_kernel_tests_pass_on_a_generic_cpu():
    run_kernel_tests(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")


@x86
def test_the_kernel_tests_pass_at_the_other_register_width(tmp_path):
    """A CPU with AVX-512 is held to AVX2. One without runs AVX-512's layout on portable instructions."""
    if llvm.get_host_cpu_features().get("avx512bw"):
        run_kernel_tests(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma")
    else:
        setup = "from encdb.index import simd; simd._register_bytes = lambda context: 64"
        run_kernel_tests(setup, NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize(
    ("triple", "features", "instructions"),
    [
        ("aarch64-unknown-linux-gnu", {"neon"}, ["tbl"]),
        ("x86_64-unknown-linux-gnu", AVX512, ["vpshufb", "vpmaddubsw", "zmm"]),
        ("x86_64-unknown-linux-gnu", AVX512 | {"avx512vnni"}, ["vpshufb", "vpdpbusd", "zmm"]),
        ("x86_64-unknown-linux-gnu", {"avx2", "avxvnni"}, ["vpshufb", "vpdpbusd"]),
    ],
    ids=["neon", "avx512", "avx512-vnni", "avx-vnni"],
)
def test_the_chosen_instructions_compile(monkeypatch, triple, features, instructions):
    """All other vector code is generic IR, which LLVM compiles for any CPU."""
    modules, add = [], numba.core.codegen.CPUCodeLibrary.add_ir_module

    class Captured(Exception):
        pass

    def capture(library, module):
        if "lookup_and_dot" in module.name:
            modules.append(str(module))
            raise Captured
        add(library, module)  # numba's own runtime, if this is the process's first compilation

    size = 64 if "avx512bw" in features else 32
    words = size // 4

    def lookup_and_dot(tables, nibbles, sums):
        found = lookup(load(tables, 0, size), load(nibbles, 0, size))
        store(sums, 0, dot4(load(sums, 0, words), found, load(tables, 0, size)))

    monkeypatch.setattr(simd, "_features", lambda context: features)
    monkeypatch.setattr(numba.core.codegen.CPUCodeLibrary, "add_ir_module", capture)
    with pytest.raises(Captured):
        numba.njit(lookup_and_dot)(np.zeros(64, np.uint8), np.zeros(64, np.uint8), np.zeros(16, np.int32))

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        target = llvm.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip(f"this llvmlite cannot compile for {triple}")
    machine = target.create_target_machine(features=",".join(f"+{name}" for name in features))
    module = llvm.parse_assembly(modules[0])
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    assembly = machine.emit_assembly(module)
    assert all(name in assembly for name in instructions)
