"""Empty modules in place of the GPU-only packages that SGLang imports and its scheduler never runs."""

import os
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

_PACKAGES = ("compressed_tensors", "gguf", "IPython", "sentencepiece", "sgl_kernel", "torchvision", "triton", "tvm_ffi")
_ARITHMETIC = {
    "cdiv": lambda dividend, divisor: -(-dividend // divisor),
    "next_power_of_2": lambda number: 1 << max(number - 1, 0).bit_length(),
}


class _Blank(type):
    """A name from an absent package. It is a class, so that it can be subclassed and appear in annotations."""

    def __getattr__(cls, name: str) -> "_Blank":
        if name == "get_current_target":  # how SGLang asks Triton for a GPU
            raise AttributeError(name)
        return _add_blank(cls, name)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.__module__ != __name__:  # one of SGLang's own subclasses
            return super().__call__(*args, **kwargs)
        if len(args) == 1 and (callable(args[0]) or isinstance(args[0], int | float)):
            return args[0]  # a decorator, or a wrapper of a constant
        return cls

    def __getitem__(cls, grid: object) -> NoReturn:
        raise RuntimeError(f"the GPU kernel {cls.__name__} was launched")


def _add_blank(owner: object, name: str) -> _Blank:
    if name.startswith("__"):
        raise AttributeError(name)
    blank = _Blank(name, (), {"__module__": __name__})
    setattr(owner, name, blank)
    return blank


class _Module(ModuleType):
    __version__ = "3.6.0"  # only Triton's is read

    def __getattr__(self, name: str) -> _Blank:
        return _add_blank(self, name)


class _Importer(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self._absent = {name for name in _PACKAGES if find_spec(name) is None}

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if fullname.partition(".")[0] in self._absent else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "triton":
            vars(module).update(_ARITHMETIC)


def install() -> None:
    """Call before anything imports SGLang."""
    if any(isinstance(finder, _Importer) for finder in sys.meta_path):
        return
    os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
    os.environ["SGLANG_HOST_IP"] = "127.0.0.1"  # or it finds its address by opening a socket to the outside
    # PyTorch and Transformers remember which optional packages they found, and must not find the stand-ins.
    import_module("torch._dynamo")
    probes = import_module("torch.utils._triton")
    probes.has_triton_package()
    probes.has_triton()
    probes = import_module("transformers.utils.import_utils")
    probes.is_torchvision_available()
    probes.is_triton_available()
    sys.meta_path.append(_Importer())
