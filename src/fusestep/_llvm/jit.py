"""Compile LLVM IR for this CPU and load it into the process."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from fusestep._compat.llvm import context
from fusestep._llvm import cache

#: Held for every call into LLVM. It is reentrant because the garbage collector may unload a library at any moment.
_lock = threading.RLock()

# A fork waits until no thread is inside LLVM. The child would get its locks held, and its data half changed.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@dataclass(frozen=True)
class Target:
    """The processor to compile for, in LLVM's terms."""

    triple: str
    cpu: str
    features: str

    @property
    def has_avx(self) -> bool:
        return "+avx" in self.features.split(",")

    @property
    def has_half(self) -> bool:
        """Whether the processor converts to and from float16 in hardware."""
        return "+f16c" in self.features.split(",") or self.triple.startswith(("aarch64", "arm64"))


@functools.cache
def host() -> Target:
    """Initialise LLVM, and return the target for this machine's CPU."""
    with _lock:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # some systems list none; the CPU's name then implies them
            features = ""
        return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


class Library:
    """A module of LLVM IR, compiled or taken from the cache, and loaded into the process.

    ``symbols`` gives the addresses of the external functions that ``source`` calls. Keep this object alive for as long
    as its functions may be called.
    """

    def __init__(self, source: str, target: Target, symbols: Mapping[str, int] | None = None) -> None:
        key = "\n".join([llvmlite.__version__, str(llvm.llvm_version_info), repr(target), source])
        with _lock:
            code = cache.fetch(key, lambda: _compile(source, target))
            for name, address in (symbols or {}).items():
                llvm.add_symbol(name, address)
            empty = llvm.parse_assembly("", context())
            empty.triple = target.triple
            self._engine = llvm.create_mcjit_compiler(empty, _machine(target))
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
        weakref.finalize(self, _unload, self._engine).atexit = False

    def address(self, function: str) -> int:
        with _lock:
            return int(self._engine.get_function_address(function))


def _unload(engine: Any) -> None:
    with _lock:
        engine.close()


def _machine(target: Target) -> Any:
    llvm_target = llvm.Target.from_triple(target.triple)
    return llvm_target.create_target_machine(cpu=target.cpu, features=target.features, opt=2, jit=True)


def _compile(source: str, target: Target) -> bytes:
    machine = _machine(target)
    module = llvm.parse_assembly(source, context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # Our IR is already written with vectors, so these LLVM passes would only add compile time.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))
