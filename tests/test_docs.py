"""The manual's code runs, its links lead somewhere, and its reference is complete."""

import doctest
import re
import subprocess
import sys

import numpy
import pytest

import devicestack as ds
from support import ROOT, environment, installed, need_simulator, python

README, MANUAL = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, *MANUAL]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", [each for each in MANUAL if code_of(each)], ids=lambda p: p.name)
def test_code_on_the_page_runs(page, tmp_path):
    code = code_of(page)
    for heavy in ("distributed", "fastapi", "lightning", "scipy"):
        if heavy in code:
            installed(heavy)
    libraries = [name for name in ("torch", "jax") if f"import {name}" in code]
    for name in libraries:
        installed(name)
    if "def test_" in code:
        (tmp_path / "test_page.py").write_text(code)
        arguments = ["-p", "devicestack._pytest_plugin", "--virtual-gpus=4", str(tmp_path)]
        script = f"import pytest; print(pytest.main({arguments}).name)"
        assert python(script, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1).endswith("OK")
    elif "import cupy" in code:
        assert python(code + "print('end')", gpus=4).endswith("end")
    else:
        gpus = f"devicestack.testing.virtual_gpus(4, libraries={libraries})"
        script = f"import devicestack\nwith {gpus}: exec({code!r})"
        assert python(script + "\nprint('end')").endswith("end")


@pytest.mark.parametrize("number", range(3))
def test_readmes_programs_print_what_it_shows(number, tmp_path):
    pattern = r"^```python\n(.*?)^```\s*^```text\n(.*?)^```"
    program, shown = re.findall(pattern, README.read_text(), re.M | re.S)[number]
    if "import torch" in program:
        installed("torch")
    (script := tmp_path / "program.py").write_text(program)
    done = subprocess.run(
        [sys.executable, script], env=environment(), capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == (shown, "")


def test_docstring_examples():
    runner, names = doctest.DocTestRunner(), {name: getattr(ds, name) for name in ds.__all__}
    names.update(numpy=numpy, virtual_gpus=ds.testing.virtual_gpus)
    for name, value in names.items():
        if getattr(type(value), "__module__", "") == "builtins" and value is not numpy:
            for test in doctest.DocTestFinder().find(value, name, module=False, globs=names):
                runner.run(test)
    assert (runner.failures, runner.tries > 10) == (0, True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_reference_covers_every_public_name():
    listed = set(re.findall(r"^\| `(\w+)", (ROOT / "docs" / "api.md").read_text(), re.M))
    assert listed >= {*ds.__all__, *ds.testing.__all__, "DevicePlugin", "DataLoader"}


def test_benchmarks_and_soaks_still_run():
    need_simulator()
    names = ["scopes", "gpu_scopes", "loops", "streams", "arrays", "steering", "loader"]
    names += ["torch_loader", "correctness", "release", "soak"]
    command = [sys.executable, "-m", "benchmarks", "--quick", *names]
    done = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall(r"^\| [^|]+ \| right \|", done.stdout, re.M)) == 8


def test_hardware_run_fails_where_there_is_no_gpu(tmp_path):
    report = tmp_path / "report.md"
    for arguments in (["benchmarks.hardware", f"--report={report}"], ["pytest", "-m", "gpu"]):
        variables = environment(CUDA_VISIBLE_DEVICES="")
        command = [sys.executable, "-m", *arguments]
        done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
        assert (done.returncode > 0, "needs a GPU" in done.stderr) == (True, True)
    assert "- FAILED: Machine" in report.read_text()
