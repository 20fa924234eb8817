"""Python imports this at its start. Processes that never import torch pay nothing."""

import os
import sys
from importlib.machinery import PathFinder


class _TorchFinder:
    def find_spec(self, name, path=None, target=None):
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec is None:
            return None
        import_torch = spec.loader.exec_module

        def import_with_stand_in(module):
            from tests.support.stand_in_cuda import hooks  # noqa: F401  PyTorch looks for its CUDA hooks only once.

            import_torch(module)
            from tests.support.stand_in_cuda import kernels, runtime

            kernels.install()
            runtime.install()
            if os.environ.get("TRITON_INTERPRET") == "1":
                from tests.support.stand_in_cuda import triton_interpreter

                triton_interpreter.install()

        spec.loader.exec_module = import_with_stand_in
        return spec


sys.meta_path.insert(0, _TorchFinder())
