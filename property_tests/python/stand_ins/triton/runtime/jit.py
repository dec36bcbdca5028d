import inspect
import types


class CompilationError(Exception):
    pass


class OutOfResources(Exception):
    pass


class Launchable:
    def __getitem__(self, grid):
        return lambda *args, **kwargs: self.run(*args, grid=grid, warmup=False, **kwargs)


class JITFunction(Launchable):
    def __init__(self, fn):
        self.fn, self.arg_names = fn, list(inspect.signature(fn).parameters)

    def run(self, *args, grid, warmup, num_warps=4, **kwargs):
        self.fn(*args, **kwargs)
        return types.SimpleNamespace(name=self.fn.__name__)
