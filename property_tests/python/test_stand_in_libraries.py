"""Adapters that cannot run here, through --impl, on stand-ins that behave as their libraries do."""

import json
import os
import sys
from pathlib import Path

import fp8check
import in_process
import pytest

pytest.importorskip("torch")

LIBRARIES = str(Path(__file__).with_name("stand_in_libraries"))
AITER = "--impl aiter --device cpu"
SPLIT, UNSPLIT = "2x64x2048", "17x64x2048"  # the stand-in's table has a row for the first
SLICES = "deterministic=false partials=bf16 splits=8"
ONE_TOKEN = (1, 128, 128, 2, 2)
EXPERTS = [ONE_TOKEN, (33, 128, 256, 4, 3)]  # for two stages, and for one


@pytest.fixture(autouse=True)
def libraries(shell, monkeypatch):
    monkeypatch.syspath_prepend(LIBRARIES)
    monkeypatch.setenv("PYTHONPATH", LIBRARIES, prepend=os.pathsep)
    loaded = set(sys.modules)
    yield
    for name in set(sys.modules) - loaded:
        if name.startswith(("aiter", "vllm", "sglang")):
            del sys.modules[name]


def cases_of(impl, kernel, shapes=(), **options):
    """They share one worker, since each takes seconds to import torch."""
    arch = "gfx950" if impl.startswith("aiter") else "sm_90"
    usual = {"arch": arch, "device": "cpu", "level": "quick"}
    return fp8check.cases(impl, kernel=kernel, shapes=shapes, **usual | options)


def run(cases):
    return cases[0]._shared.run(None, 0, True)


def keys_by_shape(report):
    notes = [note.split() for case in report.cases for note in case["notes"] if "picks" in note]
    return {
        words[1].strip(","): " ".join(x.strip(",") for x in words if "=" in x) for words in notes
    }


def failure(report):
    return next(case for case in report.cases if case["verdict"] == "fail")


@pytest.mark.parametrize(
    ("impl", "kernel", "shapes", "options"),
    [
        ("aiter", "a8w8", [(2, 32, 1024), (17, 32, 1024)], {}),
        ("aiter-bpreshuffle", "a8w8", [(2, 256, 256)], {}),
        ("aiter-bpreshuffle", "a8w8", [(2, 128, 1024), (2, 128, 512)], {"a_dtype": "int8"}),
        ("aiter-batched", "a8w8", [(2, 3, 16, 512)], {}),
        ("aiter-triton", "a8w8", [(3, 16, 256), (3, 16, 512)], {"bias": True}),
        ("aiter-triton-atomic", "a16w16", [(3, 16, 512), (3, 16, 256)], {"out_dtype": "bf16"}),
        ("aiter", "moe", EXPERTS, {}),
        ("aiter", "quant-token", [(33, 256), (33, 128)], {}),
        ("vllm", "moe", [ONE_TOKEN], {}),
        ("sglang-cuda", "quant-group", [(33, 128), (33, 256)], {}),
    ],
)
def test_a_library_passes_until_it_has_a_fault(impl, kernel, shapes, options):
    cases = cases_of(impl, kernel, shapes, **options)
    report = run(cases)
    assert report.passed and "could not tell" not in str(report), report
    Path("fault").touch()
    assert failure(run(cases))["wrong"] > 0


@pytest.mark.parametrize(
    ("impl", "kernel", "keys"),
    [
        ("aiter", "quant-tensor", {}),
        ("aiter", "quant-group", {}),
        ("aiter", "quant-mx", {}),
        ("aiter-triton-preshuffled", "blockscale", {}),
        ("sglang-cuda", "quant-token", {}),
        ("sglang-cuda", "quant-group", {"x_dtype": "f16"}),
        ("vllm-cuda", "quant-tensor", {}),
        ("vllm-cuda", "quant-token", {}),
        ("vllm-cuda", "quant-group", {}),
        ("vllm-cuda", "paged-store", {}),
        ("vllm-cuda", "paged-store", {"cache_layout": "hnd"}),
        ("vllm-cuda", "paged-store", {"cache_layout": "classic"}),
        ("vllm", "rmsnorm", {}),
        ("vllm", "silu-mul", {}),
    ],
)
def test_so_do_these_which_need_no_worker(impl, kernel, keys):
    shape = {"blockscale": (3, 32, 256), "paged-store": (2, 9, 2, 32, 4)}.get(kernel, (9, 256))
    report = in_process.check(impl, kernel, [shape], **keys)
    assert report.passed, report
    Path("fault").touch()
    report = in_process.check(impl, kernel, [shape], fail_fast=True, **keys)
    assert failure(report)["wrong"] > 0


def test_vllms_experts_follow_the_recipe_whatever_the_environment_says(monkeypatch):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM_E8M0", "0")
    for recipe in ("vllm-cuda-ue8m0", "vllm-cuda"):
        assert in_process.check("vllm", "moe", [ONE_TOKEN], recipe=recipe).passed


def test_a_rows_keys_hold_at_its_shape_alone():
    cases = cases_of("aiter", "blockscale", [UNSPLIT, SPLIT])
    report = run(cases)
    assert report.passed and keys_by_shape(report) == {SPLIT: SLICES}
    assert f"such as {SPLIT}, cases were judged with {SLICES}" in str(report)

    # As under pytest, each case is run alone.
    by_name = {case.name: case for case in cases}
    split, unsplit = (by_name[f"blockscale-realistic-{shape}"] for shape in (SPLIT, UNSPLIT))
    assert split.check().passed
    Path("fault").touch()
    assert failure(unsplit.check())["wrong"] > 0
    assert not split.check().passed


def test_a_case_is_made_under_its_rows_keys():
    """Data for a strict contract may sum inexactly in bf16, which only a bound can judge."""
    report = run(cases_of("aiter", "blockscale", [SPLIT]))
    ran = [case for case in report.cases if "-positions-" in case["name"]]
    assert {case["method"] for case in ran} == {"exact"}

    # There are more of them under those keys, and all must run.
    declared = cases_of("aiter", "blockscale", [SPLIT], partials="bf16", splits=8)
    wanted = sum("-positions-" in case.name for case in declared)
    assert wanted > len(ran)
    assert sum(case["multiply_adds"] for case in ran) == wanted * 2 * 64 * 2048


def test_a_key_that_the_user_sets_wins_and_its_saved_failure_repeats(shell):
    options = (
        f"--kernel blockscale --arch gfx950 --shape {SPLIT} --case blockscale-realistic-{SPLIT}"
    )
    result = shell(f"fp8check {options} {AITER} --set partials=f32 --json -")
    (case,) = json.loads(result.stdout)["cases"]
    assert case["verdict"] == "fail"
    # It was shrunk within the row, and holds the user's key.
    assert "x64x2048-" in case["shrunk"]
    assert shell(f"fp8check gen {options} --out generated").returncode == 0
    result = shell(f"fp8check run generated {case['shrunk']} {AITER} --failures '' --json -")
    assert [x["verdict"] for x in json.loads(result.stdout)["cases"]] == ["pass", "fail"]


def test_assembly_rows_truncate_and_other_kernels_must_not():
    shapes = ["2x128x512", "2x128x1024", "2x64x512", "2x80x512"]
    cases = cases_of("aiter-bpreshuffle", "blockscale", shapes)
    report = run(cases)
    assert report.passed, report
    assert keys_by_shape(report) == {
        shapes[0]: "out_rounding=toward-zero",
        shapes[1]: "deterministic=false out_rounding=toward-zero partials=bf16 splits=4",
    }
    refused = [case for case in report.cases if shapes[3] in case["name"]]
    assert {(case["verdict"], case["notes"][0]) for case in refused} == {
        ("skipped", "aiter has no kernel for it: This GEMM is not supported!")
    }
    Path("fault").touch()
    assert shapes[2] in failure(run(cases))["name"]


def test_a_check_plans_within_the_default_kernel_and_still_runs_narrower_rows():
    limits = {"M": range(1, 17), "K": range(128, 257, 128)}
    report = run(cases_of("aiter-bpreshuffle", "blockscale", supports=limits))
    assert report.passed and "no kernel for it" not in str(report.cases), report
    assert [case["shape"] for case in report.cases if case["row"]] == [[16, 48, 128]]


@pytest.mark.parametrize(
    ("impl", "kernel", "arch", "n", "k"),
    [
        ("aiter-bpreshuffle", "blockscale", "gfx942", 64, 128),
        ("aiter-bpreshuffle", "a8w8", "gfx950", 256, 256),
        ("aiter-batched", "a8w8", "gfx950", 16, 512),
        ("vllm-cutlass", "blockscale", "sm_90", 16, 128),
        ("vllm-cutlass", "blockscale", "sm_120", 128, 128),
    ],
)
def test_the_plan_keeps_to_what_the_default_kernel_takes(impl, kernel, arch, n, k, shell):
    listed = shell(
        f"fp8check --kernel {kernel} --impl {impl} --arch {arch} --level quick --list --json -"
    )
    shapes = [case["shape"][-2:] for case in json.loads(listed.stdout)["cases"]]
    assert {columns % n for columns, _ in shapes} == {0} and any(x % (2 * n) for x, _ in shapes)
    assert min(depth for _, depth in shapes) >= k


def test_vllm_has_whole_blocks_of_n_on_sm_120():
    cases = cases_of("vllm-cutlass", "blockscale", [(3, 144, 256), (3, 256, 256)], arch="sm_120")
    report = run(cases)
    assert report.passed and "only if N%128" in report.cases[0]["notes"][0]
    Path("fault").touch()
    assert failure(run(cases))["wrong"] > 0


def test_a_refusal_fails_a_tables_own_row_but_not_its_shape(shell):
    table = Path("a8w8_blockscale_bpreshuffle_tuned_gemm.csv")
    table.write_text(
        "M,N,K,libtype,splitK,kernelName\n"
        "16,80,128,ck,0,tile_256x16x64x128\n"
        "16,80,256,ck,0,tile_256x16x16x128\n"
        "16,128,512,asm,1,assembly\n"
    )

    def verdicts(more):
        options = f"--arch gfx950 --level quick --failures '' --json - {more}"
        result = shell(f"fp8check sweep {table} {AITER} {options}")
        return [case["verdict"] for case in json.loads(result.stdout)["cases"]]

    assert verdicts("") == ["fail", "pass", "pass"]
    # At the last shape, the stand-in's own table has an assembly kernel too.
    assert verdicts("--shapes-only") == ["skipped", "skipped", "pass"]


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("HIP error: an illegal memory access was encountered"),
        RuntimeError("the kernel is not present in the compiled registry"),
        RuntimeError("HIP error: launch failure\nAn earlier log: This GEMM is not supported!"),
        NotImplementedError("This GEMM is not supported!"),
    ],
)
def test_no_other_error_is_taken_for_a_refusal(error, provide):
    def raises(*arguments):
        raise error

    provide({"aiter:gemm_a8w8_blockscale": raises})
    fn = fp8check._adapters.find("aiter", "blockscale").fn
    (case, *_) = fp8check.cases(fn, kernel="blockscale", arch="cpu", shapes=["1x16x128"])
    assert case.check().verdict == "fail"


def test_a_lookup_that_has_changed_leaves_the_contract_strict(tmp_path, monkeypatch):
    for name, source in {
        "__init__": "from torch_kernels import gemm as gemm_a8w8_blockscale",
        "ops": "",
    }.items():
        (tmp_path / "aiter").mkdir(exist_ok=True)
        (tmp_path / "aiter" / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    report = run(cases_of("aiter", "blockscale", ["1x16x128"]))
    assert report.passed and "could not tell which kernel" in str(report)


def test_a_row_is_not_run_on_a_gluon_kernel(shell):
    table = Path("gfx950-GEMM-A8W8_BLOCKSCALE-N=16-K=128.json")
    table.write_text('{"M_LEQ_1": {}, "M_LEQ_4": {}}')
    result = shell(f"fp8check sweep {table} {AITER} --arch gfx950 --level quick --json -")
    on_triton, on_gluon = json.loads(result.stdout)["cases"]
    assert (on_triton["verdict"], on_gluon["verdict"]) == ("pass", "not-run")
    assert "Gluon" in on_gluon["picked"]


def test_sglang_widens_a_rows_tile_of_k_as_its_loader_does(shell):
    table = "N=16,K=256,device_name=AMD_Instinct_MI300X,dtype=fp8_w8a8,block_shape=[128,128].json"
    Path(table).write_text('{"1": {"BLOCK_SIZE_K": 64}, "2": {"BLOCK_SIZE_K": 256}}')
    options = "--impl sglang-triton --device cpu --arch gfx942 --level quick --failures '' --json -"
    cases = json.loads(shell(f"fp8check sweep {table} {options}").stdout)["cases"]
    assert [case["verdict"] for case in cases] == ["pass", "fail"]
