def _get_gemm_config_cached(name, m, n, k, backend=None):
    return {"NUM_KSPLIT": 4 if k >= 512 else 1}, False
