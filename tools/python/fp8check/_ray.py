"""Running the shards of a sweep on a Ray cluster."""

import ctypes
import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from . import _core

_RETRIES = 3
_BAD_INPUT = 2
_PR_SET_PDEATHSIG = 1


class _Killed(Exception):
    pass


def run_shards(
    address: str, arguments: list[str], tables: list[str], count: int, wants_gpu: bool
) -> list[tuple[str, str]]:
    """Each shard's JSON report, or else why it has none."""
    try:
        import ray
    except ImportError:
        raise _core.Unavailable("--ray needs Ray: pip install 'fp8check[ray]'") from None
    try:
        ray.init(address=address, logging_level="ERROR")
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise _core.Unavailable(f"cannot reach Ray at {address}: {error}") from None
    try:
        gpus = int(ray.cluster_resources().get("GPU", 0)) if wants_gpu else 0
        count = count or gpus or sum(node["Alive"] for node in ray.nodes())
        task = ray.remote(num_gpus=min(gpus, 1), max_retries=_RETRIES, retry_exceptions=[_Killed])
        run = task(_run_shard).remote
        digests = {table: _digest(Path(table)) for table in tables}
        shards = [f"{index}/{count}" for index in range(1, count + 1)]
        pending = [run([*arguments, "--shard", shard], os.getcwd(), digests) for shard in shards]
        return [_answer(ray, reference) for reference in pending]
    finally:
        ray.shutdown()


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else ""


def _answer(ray: Any, reference: Any) -> tuple[str, str]:
    try:
        status, report, said = ray.get(reference)
    except ray.exceptions.RayError as error:
        return "", _last_line(str(error))
    if status == _BAD_INPUT:
        raise _core.Error(_last_line(said))
    try:
        if json.loads(report).get("shard"):
            return report, ""
    except ValueError:
        pass
    return "", _last_line(said) or f"it ended with exit status {status}"


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].removeprefix("fp8check: ").removeprefix("not run: ")


def _run_shard(arguments: list[str], folder: str, digests: dict[str, str]) -> tuple[int, str, str]:
    folder = folder if os.path.isdir(folder) else os.getcwd()
    for table, digest in digests.items():
        if _digest(Path(folder, table)) != digest:
            return (
                _BAD_INPUT,
                "",
                f"{table} is missing on the node {os.uname()[1]}, or differs there",
            )
    prctl = ctypes.CDLL(None).prctl
    finished = subprocess.run(
        [sys.executable, "-m", "fp8check", *arguments, "--json", "-"],
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
        cwd=folder,
        env={name: text for name, text in os.environ.items() if name != "GITHUB_STEP_SUMMARY"},
        # If this worker dies, Ray gives its GPU to another, so the shard must not go on using it.
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
    )
    if finished.returncode < 0:
        raise _Killed(f"it was killed ({signal.strsignal(-finished.returncode)})")
    return finished.returncode, finished.stdout, finished.stderr[-4000:]
