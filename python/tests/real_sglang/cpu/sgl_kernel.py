"""Stands in for SGLang's CPU kernels, which are not on PyPI. Every name imports, and raises when called."""

import importlib.machinery
import sys
import types


class _Absent(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(f"{self.__name__}.{name}")

    def __call__(self, *_, **__):
        raise NotImplementedError(f"{self.__name__} is not installed")


class _Importer:
    def find_spec(self, name, *_):
        if name.startswith(f"{__name__}."):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Absent(spec.name)

    def exec_module(self, module):
        pass


__path__ = []
__getattr__ = _Absent(__name__).__getattr__
sys.meta_path.append(_Importer())
