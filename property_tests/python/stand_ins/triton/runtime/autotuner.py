import math

from .jit import Launchable, OutOfResources


class Config:
    def __init__(self, kwargs, num_warps=4, pre_hook=None):
        self.kwargs, self.num_warps, self.pre_hook = kwargs, num_warps, pre_hook


class Heuristics(Launchable):
    def __init__(self, fn, values):
        self.fn, self.arg_names, self.values = fn, fn.arg_names, values

    def run(self, *args, **kwargs):
        named = dict(zip(self.arg_names, args, strict=False), **kwargs)
        return self.fn.run(*args, **kwargs, **{x: rule(named) for x, rule in self.values.items()})


class Autotuner(Launchable):
    """It tunes once for each shape of its first argument."""

    def __init__(self, fn, configs, keeps=lambda config, arguments: True, reset_to_zero=()):
        self.fn, self.arg_names, self.configs = fn, fn.arg_names, configs
        self.keeps, self.reset_to_zero = keeps, reset_to_zero
        self.cache, self.cache_results = {}, True

    def do_bench(self, launch, quantiles):
        raise SystemExit("a benchmark takes far too long")

    def prune_configs(self, kwargs):
        return [config for config in self.configs if self.keeps(config, self.nargs)]

    def run(self, *args, **kwargs):
        def launch(config):
            if config.pre_hook:
                config.pre_hook(self.nargs)
            return self.fn.run(*args, **kwargs, **config.kwargs, num_warps=config.num_warps)

        def time_of(config):
            try:
                return self.do_bench(lambda: launch(config), quantiles=(0.5, 0.2, 0.8))
            except OutOfResources:
                return [math.inf]

        self.nargs = dict(zip(self.arg_names, args, strict=False))
        key = args[0].shape
        if len(self.configs) > 1 and key not in self.cache:
            assert not self.cache_results, "its choice would be written to disk"
            self.cache[key] = min(self.prune_configs(kwargs), key=time_of)
            for name in self.reset_to_zero:
                self.nargs[name][...] = 0
        self.best_config = self.cache[key] if len(self.configs) > 1 else self.configs[0]
        return launch(self.best_config)
