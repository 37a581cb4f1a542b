"""Installs cudarun when a process first imports torch or Triton, so that ranks get it too."""

import importlib.machinery
import sys


class AroundImport:
    def find_spec(self, name, path, target=None):
        spec = (
            importlib.machinery.PathFinder.find_spec(name, path)
            if name in ("torch", "triton")
            else None
        )
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module):
                import cudarun

                cudarun.runtime()
                execute(module)
                cudarun.install_operators() if name == "torch" else cudarun.install_triton()

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, AroundImport())
