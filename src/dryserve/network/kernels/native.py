"""Loading a kernel's machine code from the user's cache.

Numba's own cache would do, but importing Numba and reading it costs more than most simulations.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from ctypes import CFUNCTYPE, c_char_p, c_int64, c_void_p
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import llvmlite  # type: ignore[import-untyped]
import llvmlite.binding as llvm  # type: ignore[import-untyped]
from platformdirs import user_cache_path

from dryserve.errors import InputError
from dryserve.files import write_files

_DIGEST_BYTES = 32


class Kernel:
    def __init__(self, code: bytes, machine: Any) -> None:
        self._engine = engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)  # owns the code
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        start = CFUNCTYPE(c_int64, c_void_p, c_char_p, c_char_p, c_char_p, c_int64, c_int64)
        self.start: Callable[..., int] = start(engine.get_function_address("start"))
        self.run: Callable[..., int] = CFUNCTYPE(c_int64, c_void_p, c_int64)(engine.get_function_address("run"))


@cache
def load_kernel(model: str, dragonfly: bool = False) -> Kernel:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # For any CPU of this kind, since machines may share a home folder.
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=3, jit=True)
    here = Path(__file__).parent
    sources = [path.read_bytes() for folder in (here, here.parent / model) for path in sorted(folder.glob("*.py"))]
    key = sha256(b"".join([*sources, f"{llvmlite.__version__} {machine.triple}".encode()])).hexdigest()
    path = user_cache_path("dryserve") / "kernels" / f"{model}{'-dragonfly' * dragonfly}-{key[:24]}"
    code = read_cached(path)
    if code is None:
        print(f"Compiling the {model} model. This takes under half a minute, once.", file=sys.stderr)
        from dryserve.network.kernels.compiler import object_code

        code = object_code(f"dryserve.network.{model}.kernel", "DRAGONFLY_STATE" if dragonfly else "STATE", machine)
        _write(path, code)
    return Kernel(code, machine)


def read_cached(path: Path) -> bytes | None:
    with suppress(OSError):
        saved = path.read_bytes()
        if saved[:_DIGEST_BYTES] == sha256(saved[_DIGEST_BYTES:]).digest():  # damaged code would crash
            return saved[_DIGEST_BYTES:]
    return None


def _write(path: Path, code: bytes) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_files({str(path): [sha256(code).digest(), code]})
    except (OSError, InputError):
        print(
            f"It cannot be kept in {path.parent}. Set XDG_CACHE_HOME to a folder that can be written.", file=sys.stderr
        )
