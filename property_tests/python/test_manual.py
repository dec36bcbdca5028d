"""The manual's examples work, by the rules in manual.py, and its links lead somewhere."""

import itertools
import os
import re
from collections import Counter
from pathlib import Path

import pytest

manual = pytest.importorskip("manual")  # it needs markdown-it-py and PyYAML
CHECKOUT = manual.CHECKOUT
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in CHECKOUT.glob("docs/*.md"))]


@pytest.fixture
def run_page(shell, monkeypatch):
    """C++ examples are built against FP8CHECK_PREFIX, where `cmake --install` put the library."""
    if prefix := os.environ.get("FP8CHECK_PREFIX"):
        (library,) = Path(prefix).glob("lib*/**/libfp8check.so")
        monkeypatch.setenv("CMAKE_PREFIX_PATH", prefix, prepend=os.pathsep)
        monkeypatch.setenv("CPATH", f"{prefix}/include", prepend=os.pathsep)
        for name in "LIBRARY_PATH", "LD_LIBRARY_PATH":
            monkeypatch.setenv(name, str(library.parent), prepend=os.pathsep)
    return lambda page: shell(f"python -B -u '{manual.__file__}' '{page}'")


@pytest.mark.parametrize("page", PAGES)
def test_examples(page, run_page):
    pytest.importorskip("torch")
    pytest.importorskip("safetensors")
    links_library = re.search(r"find_package\(fp8check|-lfp8check", (CHECKOUT / page).read_text())
    if links_library and "FP8CHECK_PREFIX" not in os.environ:
        pytest.skip("needs the C++ library, installed in FP8CHECK_PREFIX")
    result = run_page(CHECKOUT / page)
    if result.returncode:
        pytest.fail(result.stdout + result.stderr, pytrace=False)


def page_of(*blocks):
    """Each block is its language, a colon and its text."""
    page = Path("page.md")
    page.write_text("".join("```{}\n{}\n```\n\n".format(*b.split(":", 1)) for b in blocks))
    return page


def test_a_right_page_passes(run_page):
    page = page_of(
        "python:# mine.py\nX = 6",
        "python:import mine",
        "python:print('it is', mine.X * 7, 'today')",
        "text:it is ... today",
        "sh:python -c 'import mine; exit(mine.X)'  # exits 6\ntouch ran",
        "sh:# Needs a GPU and vLLM.\nfp8check --kernel blockscale --impl vllm-triton",
        "sh:tools/test --slow",
    )
    result = run_page(page)
    assert (result.returncode, result.stdout) == (0, "")
    assert Path("ran").exists()


BROKEN = [
    (["python:1 / 0"], "ZeroDivisionError"),
    (["python:print(6 * 7)", "text:41"], "41\nThe output:\n42"),
    (["python:# Needs a GPU and vLLM.\ndef f("], "was never closed"),
    (["sh:false\ntrue"], "exit status 1"),
    (["sh:false && true\ntrue"], "exit status 1"),
    (["sh:true  # exits 1"], "it exited 0, not 1"),
    (["sh:fp8check --kernal mma  # exits 1"], "it exited 2, not 1"),
    (["sh:pip install .\nfp8check list"], "a block of their own"),
    (["cpp:// unused.cpp\nint x;"], "no later block uses unused.cpp"),
    (["cpp:fp8check::no_such_function();"], "quote a file that CI builds"),
    (["yaml:- run: >\n    fp8check verify\n    --kernal mma"], "has no option --kernal"),
    (["cmake:# CMakeLists.txt\nproject(", "sh:cmake -B build"], "CMake Error"),
    (["yaml:a: ["], "while parsing"),
    (["bash:true"], "no rule covers"),
]


@pytest.mark.parametrize(("blocks", "message"), BROKEN)
def test_a_broken_example_fails(blocks, message, run_page):
    result = run_page(page_of(*blocks))
    assert result.returncode == 1
    assert re.search(r"page.md:\d+: ", result.stdout)
    assert message in result.stdout


def anchors_of(page):
    """As GitHub makes them from the headings."""
    tokens, seen = manual.tokens_of(page), Counter()
    for opening, title in itertools.pairwise(tokens):
        if opening.type == "heading_open":
            words = "".join(child.content for child in title.children).lower()
            anchor = re.sub(r"[^\w -]", "", words).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def links_of(page):
    for token in manual.tokens_of(page):
        for part in token.children or [token]:
            if part.type.startswith("html"):
                yield from re.findall(r'(?:href|src)="([^"]+)"', part.content)
            elif link := part.attrGet("href") or part.attrGet("src"):
                yield link


def dead_links(page):
    for link in links_of(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if "://" not in link and not (
            target.exists() and (not anchor or anchor in anchors_of(target))
        ):
            yield link


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links(page):
    if dead := list(dead_links(CHECKOUT / page)):
        pytest.fail("\n".join(["these links lead nowhere:", *dead]), pytrace=False)


def test_dead_links_are_found():
    page = Path("page.md")
    page.write_text("# A `b`, c\n[1](#a-b-c) [2](page.md#a-b) [3](gone.md) ![4](gone.png)\n")
    assert list(dead_links(page)) == ["page.md#a-b", "gone.md", "gone.png"]


def test_the_readme_shows_a_real_error_map_of_an_output_that_allclose_passes(shell):
    torch = pytest.importorskip("torch")
    file = CHECKOUT / "golden/findings/a8w8-vllm-triton-scaled-mm-64x256x1024.safetensors"
    dump = pytest.importorskip("safetensors.torch").load_file(file)
    product = dump["a"].float() @ dump["b"].float().T * dump["a_scale"] * dump["b_scale"].T
    assert torch.allclose(dump["out"], product.bfloat16(), rtol=0.01, atol=0.01)
    shell(f"fp8check verify '{file}' --html report.html")
    (red,) = re.findall(r'<path class="wrong".*?/>', (CHECKOUT / "docs/error-map.svg").read_text())
    assert red in Path("report.html").read_text()
