"""Runs the examples of one page of the manual in the current folder, and prints what is wrong.

usage: manual.py PAGE

The blocks run in order, and the `python` ones share a namespace.

- A block whose first line is a comment with only a file name is saved, for a later block to use.
- A block whose first line is a comment that starts with "Needs a GPU" is only parsed. If it needs
  nothing more, and torch has a GPU, it is run.
- An `sh` block of the project's own build commands is left to CI's other stages. One that builds
  a saved CMakeLists.txt is run.
- A shell command that is meant to fail ends in `# exits 1`, or in another status.
- A `text` block directly after a block that is run is its output. Each of its lines must be in the
  real output, and `...` stands for any text.
- A C, C++ or CMake block with no file name must be an excerpt of a file that CI builds.
- YAML and JSON are parsed. The options of a `fp8check` command that is not run must exist.
"""

import contextlib
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import yaml
from markdown_it import MarkdownIt

CHECKOUT = Path(os.environ.get("FP8CHECK_CHECKOUT") or Path(__file__).resolve().parents[2])
FILE_NAME = re.compile(r"(?:#|//|/\*) *([\w/-]+\.[a-z]+) *(?:\*/)?\n")
NEEDS_A_GPU = re.compile(r"(?:#|//) Needs a GPU(.*)")
BUILD_COMMAND = re.compile(
    r"(\w+=\S+ +)*((tools|\.ci|property_tests|build)/|device/check|pip install|cmake |twine )"
)


class Broken(Exception):
    pass


@dataclass
class Block:
    line: int  # of the opening fence
    language: str
    text: str
    shown: str | None = None  # the output that the page gives for it


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks_of(page):
    blocks, end = [], None
    for token in tokens_of(page):
        if token.type not in ("fence", "code_block"):
            continue
        if token.info == "text" and token.map[0] - 1 == end:
            blocks[-1].shown = token.content
        blocks.append(Block(token.map[0] + 1, token.info, token.content))
        end = token.map[1]
    return blocks


def contains(text, line):
    return re.search(".*".join(re.escape(part.strip()) for part in line.split("...")), text)


def lines_not_in(text, lines):
    return [line for line in lines.splitlines() if not contains(text, line)]


def commands_of(script):
    lines = (line.strip() for line in script.replace("\\\n", " ").splitlines())
    return [line for line in lines if line and not line.startswith("#")]


@functools.cache
def has_gpu():
    ask = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    return shutil.which("nvidia-smi") and not subprocess.run(ask, check=False).returncode


@functools.cache
def options_of(command):
    usage = subprocess.run(["fp8check", *command, "--help"], capture_output=True, check=False)
    return re.findall(r"--[\w-]+", usage.stdout.decode())


def check_options(script):
    for line in commands_of(script):
        for subcommand, rest in re.findall(r"(?<![-\w])fp8check +([a-z]*)([^|;#&]*)", line):
            known = options_of(tuple(subcommand.split()))
            for option in re.findall(r"(?<!\S)--[\w-]+", rest):
                if option not in known:
                    raise Broken(f"fp8check {subcommand} has no option {option}")


def check_excerpt(text):
    folders = "docs/examples", "device/example", "device/include", "property_tests/example"
    for folder in [*folders, "property_tests/installed"]:
        for file in (CHECKOUT / folder).rglob("*.*"):
            if file.suffix != ".pyc" and not lines_not_in(file.read_text(), text):
                return
    raise Broken("give this block a file name and build it, or quote a file that CI builds")


@contextlib.contextmanager
def output_into(file):
    """Takes in the output of native code and of child processes too."""
    saved = {stream: os.dup(stream.fileno()) for stream in (sys.stdout, sys.stderr)}
    for stream in saved:
        stream.flush()
        os.dup2(file.fileno(), stream.fileno())
    try:
        yield
    finally:
        for stream, descriptor in saved.items():
            stream.flush()
            os.dup2(descriptor, stream.fileno())


def run_shell(script):
    exits = r'&& s=0 || s=$?; [ $s = \1 ] || { echo "it exited $s, not \1"; exit 1; }'
    script = re.sub(r"# exits (\d)$", exits, script, flags=re.MULTILINE)
    # `set -e` overlooks a failure on the left of `&&`.
    script = re.sub(r"^(.* && .*[^\\&\n])$", r"\1\n(exit $?)", script, flags=re.MULTILINE)
    subprocess.run(["bash", "-ec", script], stdin=subprocess.DEVNULL, check=True)


def run(action, shown):
    with tempfile.TemporaryFile("w+") as file:
        failed = False
        with output_into(file):
            try:
                action()
            except subprocess.CalledProcessError as error:
                failed = True
                print(f"exit status {error.returncode}")
            except (Exception, SystemExit):  # noqa: BLE001
                failed = True
                traceback.print_exc()
        file.seek(0)
        output = file.read()
    if failed:
        raise Broken(f"the example failed. Its output:\n{output}")
    if missing := lines_not_in(output, shown or ""):
        raise Broken("\n".join(["these lines are not printed:", *missing, "The output:", output]))


def check(page, block, later, namespace):
    language, text = block.language, block.text
    name, needs = FILE_NAME.match(text), NEEDS_A_GPU.match(text)
    runs = not name and (not needs or (needs[1] in ("", ".") and has_gpu()))
    if name:
        file = Path(name[1])
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        sign = "cmake -" if file.name == "CMakeLists.txt" else file.stem
        if language != "yaml" and not any(sign in other.text for other in later):
            raise Broken(f"no later block uses {file}")

    if language == "python":
        # With the page's own line numbers, tracebacks and Triton find the source.
        code = compile("\n" * block.line + text, page, "exec")
        if runs:
            run(lambda: exec(code, namespace), block.shown)  # noqa: S102
    elif language == "sh":
        builds = [bool(BUILD_COMMAND.match(line)) for line in commands_of(text)]
        if Path("CMakeLists.txt").exists() and re.search("cmake -[SB]", text):
            builds = []
        if any(builds) and not all(builds) and not needs:
            raise Broken("build commands go in a block of their own")
        if runs and not any(builds):
            run(lambda: run_shell(text), block.shown)
        else:
            run(lambda: subprocess.run(["bash", "-nc", text], check=True), None)
            check_options(text)
    elif language in ("c", "cpp", "cuda", "cmake"):
        if not name:
            check_excerpt(text.partition("\n")[2] if needs else text)
    elif language == "yaml":
        check_options(yaml.safe_dump(yaml.safe_load(text), width=sys.maxsize))  # unfolds its lines
    elif language == "json":
        json.loads(text)
    elif language not in ("text", "csv"):
        raise Broken(f"no rule covers a block in the language {language!r}, or an indented one")


def main(page):
    for folder in "docs", "golden", "device":
        Path(folder).symlink_to(CHECKOUT / folder)
    sys.path[0] = os.getcwd()
    blocks, namespace, status = blocks_of(page), {"__name__": "__main__"}, 0
    for i, block in enumerate(blocks):
        try:
            check(page, block, blocks[i + 1 :], namespace)
        except (Broken, SyntaxError, json.JSONDecodeError, yaml.YAMLError) as error:
            print(f"{page}:{block.line}: {error}\n")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
