"""verify, reference and watch, on numpy arrays."""

import collections
import os
import signal
import threading
from pathlib import Path

import fp8check
import ml_dtypes
import numpy as np
import numpy_kernels as kernels
import pytest

H100 = {"kernel": "blockscale", "arch": "h100"}


def random_inputs(m=6, n=40, k=256):
    random = np.random.default_rng(1)
    return {
        "a": random.standard_normal((m, k), np.float32).astype(ml_dtypes.float8_e4m3fn),
        "b": random.standard_normal((n, k), np.float32).astype(ml_dtypes.float8_e4m3fn),
        "a_scale": random.random((m, k // 128), np.float32),
        "b_scale": random.random((-(-n // 128), k // 128), np.float32),
    }


def test_verify_takes_any_strides():
    inputs = random_inputs()
    inputs["out"] = kernels.gemm(**inputs, out_dtype=np.float16)
    odd = {name: np.asfortranarray(x[::-1])[::-1] for name, x in inputs.items()}
    assert fp8check.verify(**H100, **odd, bias=None).passed
    odd["out"][2, 7] *= 1.1
    assert fp8check.verify(**H100, **odd).cases[0]["worst"][0]["index"] == [2, 7]
    assert fp8check.verify(**H100, **random_inputs()).verdict == "not-run"


def test_reference_is_near_the_product_and_replays():
    inputs = random_inputs()
    out = fp8check.reference(**H100, **inputs, out_dtype="f32")
    np.testing.assert_allclose(out, kernels.accumulate(**inputs), atol=0.02)
    assert fp8check.verify(**H100, **inputs, out=out).cases[0]["method"] == "replay"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a_scale": np.ones((6, 2))}, "'a_scale' is f64, but must be f32"),
        ({"a_scale": np.ones((6, 2), ">f4")}, "'a_scale' is >f4"),
        ({"a_scale": [1.0]}, "'a_scale' must be a tensor or an array, but is list"),
        ({"a_scale": np.ones((2, 6), np.float32)}, r"must have \[6,2\]"),
        ({"b": None}, "'b' is missing"),
        ({"arch": None}, "name one"),
    ],
)
def test_bad_tensors_are_an_error(change, message):
    with pytest.raises(fp8check.Error, match=message):
        fp8check.reference(**{**H100, **random_inputs(), **change})


def test_long_work_releases_the_gil_and_stops_on_ctrl_c():
    inputs = random_inputs(8192, 8192, 4096)
    over = threading.Event()
    places = collections.Counter()

    def press_again_and_again():
        while not over.wait(0.01):
            os.kill(os.getpid(), signal.SIGINT)

    # Signals that arrive during one call count as one, unless that call lets them through.
    def on_signal(number, frame):
        places[frame.f_code, frame.f_lasti] += frame.f_code is fp8check.reference.__code__
        if places[frame.f_code, frame.f_lasti] == 3 and not over.is_set():
            over.set()
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGINT, on_signal)
    thread = threading.Thread(target=press_again_and_again)
    thread.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            fp8check.reference(**H100, **inputs)
    finally:
        over.set()
        thread.join()
        signal.signal(signal.SIGINT, previous)


def test_watch_saves_the_first_nan_from_finite_inputs(shell):
    def divides_by_scale(a, b, a_scale, b_scale):
        out = kernels.gemm(a, b, a_scale, b_scale, np.float16)
        out[a_scale[:, 0] == 0] = np.nan
        return out

    watched = fp8check.watch(divides_by_scale, **H100)
    inputs = random_inputs()
    assert np.array_equal(watched(**inputs), divides_by_scale(**inputs))
    inputs["a_scale"][3] = np.nan
    watched(**inputs)
    assert not Path("fp8check-failures").exists()
    inputs["a_scale"][3] = 0
    with pytest.warns(RuntimeWarning, match="fp8check verify"):
        watched(*inputs.values())
    inputs["a_scale"][1] = 0
    watched(**inputs)
    result = shell("fp8check verify fp8check-failures --verbose")
    assert result.returncode == 1 and "1 case:" in result.stdout
    assert "the first, out[3,0], arose inside the kernel" in result.stdout


def test_watch_explains_an_overflow_that_the_contract_allows(shell):
    inputs = random_inputs()
    inputs["a_scale"][4] = 1e9
    with pytest.warns(RuntimeWarning):
        fp8check.watch(kernels.gemm_into, **H100)(**inputs, out=np.empty((6, 40), np.float16))
    result = shell("fp8check verify fp8check-failures")
    assert result.returncode == 0
    assert "out[4,0], arose because its sum" in result.stdout


def test_watch_replaces_no_file():
    inputs = random_inputs()
    inputs["a_scale"][4] = 1e9
    Path("nan.safetensors").write_text("an earlier capture")
    watched = fp8check.watch(kernels.gemm_into, path="nan.safetensors", **H100)
    with pytest.warns(RuntimeWarning, match=r"nan-\d+\.safetensors"):
        watched(**inputs, out=np.empty((6, 40), np.float16))
    assert Path("nan.safetensors").read_text() == "an earlier capture"


def test_watch_reports_a_wrong_set_up_at_the_first_call():
    watched = fp8check.watch(lambda x, w, xs, ws: kernels.accumulate(x, w, xs, ws), **H100)
    with pytest.raises(fp8check.Error, match="'a' is missing.*inputs="):
        watched(*random_inputs().values())


def test_watch_lets_the_model_go_on_if_it_cannot_save():
    Path("file").touch()
    watched = fp8check.watch(lambda **_: np.full((6, 40), np.nan, "f4"), path="file/x", **H100)
    with pytest.warns(RuntimeWarning, match="could not be saved"):
        assert watched(**random_inputs()).shape == (6, 40)
