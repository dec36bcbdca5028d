import os
from pathlib import Path


class _Tables:
    def __getattr__(self, name):
        variable = name.removesuffix("_FILE")
        kind = variable.removeprefix("AITER_CONFIG_GEMM_").lower()
        own = Path(__file__).parents[1] / "configs" / f"{kind}_tuned_gemm.csv"
        return os.environ.get(variable, own)


AITER_CONFIGS = _Tables()
