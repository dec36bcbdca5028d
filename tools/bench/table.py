"""Measures the figures of docs/performance.md, each beside its peer in the same run."""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).parent
CPUS = sorted(os.sched_getaffinity(0))
USUAL, LARGE, TENFOLD = "512x4096x4096", "4096x7168x7168", "5120x4096x4096"
SHORT_SECONDS = 2  # a longer command is repeated less often

# A child's peak memory starts at its parent's, so the parent must be small.
RUSAGE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, time.perf_counter() - start, used.ru_maxrss / 1024)
"""


class Cost(NamedTuple):
    cpu: float  # seconds
    wall: float
    megabytes: float = 0


def least(costs: list[Cost]) -> Cost:
    return Cost(*map(min, zip(*costs, strict=True)))


class Bench:
    def __init__(self, build: Path, files: Path, repeats: int, avx2: bool = False) -> None:
        self.build, self.files, self.repeats = build, files, repeats
        # These can hold a peer to a slow kernel, or to too few threads.
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("OPENBLAS_", "OMP_NUM", "MKL_NUM"))
        }
        if avx2:
            self.environment["FP8CHECK_BENCH_AVX2"] = "1"
        self.target = ""
        self.command = functools.cache(self.measure_command)

    def output_of(self, command: list[Any], threads: int) -> str:
        """Every library here starts one thread for each CPU that it may run on."""
        os.sched_setaffinity(0, CPUS[:threads])
        return subprocess.check_output(list(map(str, command)), env=self.environment, text=True)

    def python(self, *arguments: Any, threads: int = 1) -> dict[str, Cost]:
        text = self.output_of([sys.executable, HERE / "peers.py", *arguments], threads)
        return {name: Cost(*cost) for name, cost in json.loads(text).items()}

    def dgemm(self, shape: str, threads: int = 1) -> Cost:
        return self.python("dgemm", shape, threads=threads)["dgemm"]

    def inner(self, pattern: str, threads: int = 1) -> dict[str, Cost]:
        command = [self.build / "fp8check_bench", f"--benchmark_filter={pattern}"]
        command += ["--benchmark_format=json", f"--benchmark_repetitions={self.repeats}"]
        report = json.loads(self.output_of(command, threads))
        self.target = report["context"]["vector_target"]
        costs: dict[str, list[Cost]] = {}
        for run in report["benchmarks"]:
            if run.get("error_occurred"):
                raise SystemExit(f"{run['name']}: {run['error_message']}")
            if run["run_type"] == "iteration":
                name = run["name"].partition("/iterations")[0]
                costs.setdefault(name, []).append(Cost(run["cpu_time"], run["real_time"]))
        return {name: least(each) for name, each in costs.items()}

    def file(self, kind: str, shape: str) -> Path:
        """See save() in peers.py."""
        path = self.files / f"{kind}-{shape}.safetensors"
        if not path.exists():
            self.python("save", kind, shape, path, threads=len(CPUS))
        return path

    def measure_command(self, name: str, kind: str, shape: str, threads: int) -> Cost:
        command = [sys.executable, "-S", "-c", RUSAGE, self.build / "fp8check", name]
        command += [self.file(kind, shape)]
        if name == "reference":
            command += ["--out", self.files / "filled"]
        costs: list[Cost] = []
        while sum(max(cost.wall / SHORT_SECONDS, 1) for cost in costs) < self.repeats:
            costs.append(Cost(*map(float, self.output_of(command, threads).split())))
        return least(costs)


def show(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def start_table(*titles: str) -> None:
    print()
    show(*titles)
    print("|---" * len(titles) + "|")


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms"


class Row(NamedTuple):
    title: str
    own: Cost
    peer: str
    peers: Cost


def rows_beside_dgemm(bench: Bench) -> Iterator[Row]:
    dgemm = bench.dgemm(USUAL)
    inner = bench.inner("replay|estimate")
    dgemm = least([dgemm, bench.dgemm(USUAL)])
    estimate = inner.pop("estimate")
    for name, cost in inner.items():
        yield Row(name.replace("replay/", "Replay on "), cost, "DGEMM", dgemm)
    yield Row("Exact sum and its bound", estimate, "DGEMM", dgemm)


def all_rows(bench: Bench) -> Iterator[Row]:
    yield from rows_beside_dgemm(bench)
    probes = bench.inner("probe")
    title = f"Slowest of {len(probes)} exact probes at {LARGE}: generate, expect, compare"
    yield Row(title, max(probes.values()), "DGEMM", bench.dgemm(LARGE))
    for work, title in (
        ("decode", "Decode, 6x7168x7168, from FP8 bytes to verdict"),
        ("quantize", "Group quantization of 4096x7168 bf16"),
    ):
        costs = bench.python(work)
        own = costs.pop("fp8check")
        for peer, cost in costs.items():
            yield Row(title, own, peer, cost)
    (_, verify), sdpa = bench.python("attention").items()
    title = "Attention and its bound, 2,048 queries and keys"
    yield Row(title, bench.inner("attention")["attention"], *sdpa)
    yield Row("The same, with every element judged", verify, *sdpa)
    reference = bench.command("reference", "split", USUAL, 1)
    for kind, title in (("split", "an unknown split of K"), ("numpy", "no modelled schedule")):
        cost = bench.command("verify", kind, USUAL, 1)
        yield Row(f"`verify` of a file from {title}", cost, "`reference`", reference)


def show_peers(rows: Iterator[Row]) -> None:
    start_table("Work, on one thread", "CPU time", "Peer", "Its CPU time", "Our speed")
    for title, own, peer, peers in rows:
        ratio = peers.cpu / own.cpu
        times = milliseconds(own.cpu), peer, milliseconds(peers.cpu)
        show(title, *times, f"{ratio:.2f}x")


# A title, a command, a kind of file, its shape, and a shape with ten times the work.
COMMANDS = (
    ("`reference`", "reference", "split", USUAL, TENFOLD),
    ("`verify` by replay", "verify", "split", USUAL, TENFOLD),
    ("`verify` by bound", "verify", "numpy", USUAL, TENFOLD),
    ("`verify` of attention", "verify", "attention", "1024x2048", "1024x20480"),
    ("`verify` of quantization", "verify", "quant-group", "1024x7168", "10240x7168"),
)


def show_sizes(bench: Bench) -> None:
    titles = "CPU time", "Peak memory", "File"
    start_table("Command", "Shape", *titles, "Larger shape", *(f"{x} grows" for x in titles))
    for title, name, kind, *shapes in COMMANDS:
        usual, large = (bench.command(name, kind, shape, 1) for shape in shapes)
        small_file, large_file = (bench.file(kind, x).stat().st_size / 2**20 for x in shapes)
        own = milliseconds(usual.cpu), f"{usual.megabytes:,.0f} MB", f"{small_file:,.0f} MB"
        ratios = large.cpu / usual.cpu, large.megabytes / usual.megabytes, large_file / small_file
        show(title, shapes[0], *own, shapes[1], *(f"{ratio:.1f}x" for ratio in ratios))


def show_threads(bench: Bench) -> None:
    counts = sorted({1, len(CPUS)} | {n for n in (2, 4, 8) if n < len(CPUS)})

    def inner(pattern: str, threads: int) -> Cost:
        return max(bench.inner(pattern, threads).values())

    measures: dict[str, Callable[[int], Cost]] = {
        "DGEMM": functools.partial(bench.dgemm, USUAL),
        "Replay on sm_90 wgmma": functools.partial(inner, "wgmma"),
        "Exact sum and its bound": functools.partial(inner, "estimate"),
        "Attention and its bound": functools.partial(inner, "attention"),
        f"An exact probe at {LARGE}": functools.partial(inner, "positions"),
    }
    for title, name, kind, _, shape in COMMANDS:
        measures[f"{title}, {shape}"] = functools.partial(bench.command, name, kind, shape)
    start_table("Work, by the wall clock", "1 thread", *(f"{n} threads" for n in counts[1:]))
    for title, measure in measures.items():
        one, *more = (measure(n).wall for n in counts)
        show(title, milliseconds(one), *(f"{one / wall:.2f}x" for wall in more))


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/bench/run", description=__doc__)
    parser.add_argument("build", type=Path, help=argparse.SUPPRESS)
    tables = ["peers", "avx2", "sizes", "threads", "numerics"]
    parser.add_argument("--only", nargs="+", choices=tables, default=tables)
    parser.add_argument("--repeats", type=int, default=7, help="of which the fastest counts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as files:
        bench = Bench(options.build, Path(files), options.repeats)
        bench.inner("estimate")
        print(f"CPUs: {len(CPUS)}; vector target: {bench.target}")
        if "peers" in options.only:
            show_peers(all_rows(bench))
        if "avx2" in options.only and bench.target.startswith("AVX3"):
            print("\nWith fp8check held to AVX2, and DGEMM not:")
            held = Bench(options.build, Path(files), options.repeats, avx2=True)
            show_peers(rows_beside_dgemm(held))
        if "sizes" in options.only:
            show_sizes(bench)
        if "threads" in options.only:
            show_threads(bench)
        if "numerics" in options.only:
            print(bench.output_of([sys.executable, HERE / "numerics.py"], threads=1))


if __name__ == "__main__":
    main()
