"""Building, installing and importing, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from manual import ROOT
from ranks import NCCL, TORCHRUN

USE = """
import os, sys, warnings, torch, shardloss
assert shardloss.__file__.startswith(sys.argv[1]), shardloss.__file__
logits, target = torch.randn(4, 9), torch.tensor([0, 8, 3, -100])
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for dtype in (torch.float32, torch.bfloat16):
        loss = shardloss.cross_entropy(logits.to(dtype), target)
        expected = torch.nn.functional.cross_entropy(logits.to(dtype).float(), target)
        torch.testing.assert_close(loss, expected)
ours = [str(each.message) for each in caught if "shardloss" in str(each.message)]
backend = shardloss._backends.choose(os.environ["SHARDLOSS_BACKEND"], "cpu", logits.dtype)
print(backend.__module__, ours)
"""


def run(*command, cwd=None, **variables):
    environment = {**os.environ, "SHARDLOSS_BACKEND": "", **variables}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_and_use(source, site, **variables):
    flags = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--target", site]
    run(sys.executable, "-m", "pip", "install", *flags, source, **variables)
    return use(site)


def python_in(site, *arguments, **variables):
    # -S skips .pth files, through which an editable install would supply what the site lacks.
    path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    return run(sys.executable, "-S", *arguments, cwd=site, PYTHONPATH=path, **variables)


def use(site, **variables):
    return python_in(site, "-c", USE, site, **variables)


@pytest.fixture
def source(tmp_path):
    """A copy of what the build needs, without anything that was built here."""
    folder = tmp_path / "a source"
    for name in ("csrc", "python", "triton_kernels", "bench"):
        built = shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=built)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture
def wheel(source, tmp_path):
    """Built from the sdist. Optimising the C++ would take most of the time."""
    build = sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source
    run(*build, CXXFLAGS="-O0")
    (wheel,) = (tmp_path / "dist").glob("shardloss-*-cp310-abi3-*.whl")
    return wheel


def test_a_wheel_built_from_the_sdist(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert all(name.startswith("shardloss") for name in names)
    assert not any(word in name for name in names for word in ("cudarun", "ptxrun", "emulator"))
    folders = ["shardloss", "shardloss/triton_kernels", "shardloss/_bench"]  # the last are links
    paths = [path for folder in folders for path in (ROOT / "python" / folder).rglob("*.py")]
    modules = {str(path.relative_to(ROOT / "python")) for path in paths}
    assert {name for name in names if name.endswith(".py")} == modules
    assert "shardloss/py.typed" in names
    site = tmp_path / "site"
    assert install_and_use(wheel, site) == "shardloss._backends.cpu []\n"
    timed = python_in(site, "-m", "shardloss", "bench", "cpu-alone", "--small")
    assert "shardloss, in place" in timed and (site / "results/cpu-alone-1rank-small.csv").exists()
    if sys.platform == "linux":
        assert "torch" not in run("ldd", *site.glob("shardloss/*.so"))
        interpreted = use(site, SHARDLOSS_BACKEND="triton", TRITON_INTERPRET="1")
        assert interpreted == "shardloss.triton_kernels []\n"


@pytest.mark.gpu
@pytest.mark.skipif(not NCCL, reason="needs 2 GPUs")
def test_the_demo_and_check_on_two_gpus_from_an_installed_wheel(wheel, tmp_path):
    """The new environment sees this one's packages, but not its editable shardloss."""
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    (site,), python = home.glob("lib/*/site-packages"), home / "bin/python"
    (site / "others.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-m", "pip", "install", "--no-deps", "--no-index", "--ignore-installed", wheel)
    (home / ".ready").touch()
    assert run(python, "-c", "import shardloss; print(shardloss.__file__)").startswith(str(site))

    two = {
        "CUDA_VISIBLE_DEVICES": ",".join(
            os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:2]
        )
    }
    demo = run("make", "demo", f"VENV={home}", "ARGS=--steps 3", cwd=ROOT, MAKEFLAGS="", **two)
    assert "nccl" in demo and "Triton kernels, compiled" in demo
    assert float(re.search(r"largest difference in loss over 3 steps: (\S+)", demo)[1]) < 1e-5
    lines = run(python, *TORCHRUN, "-m", "shardloss", "check", cwd=tmp_path, **two).splitlines()
    assert lines[2] == "Process group: 2 nccl ranks" and "triton, compiled" in lines[3]
    assert lines[-1] == "Every loss matches float64."


@pytest.mark.slow
def test_a_git_url_on_a_machine_without_a_compiler(source, tmp_path):
    run("git", "init", "-q", cwd=source)
    run("git", "add", ".", cwd=source)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "commit",
        "-qm.",
        cwd=source,
    )
    output = install_and_use(f"git+{source.as_uri()}", tmp_path / "site", CXX="no-such-compiler")
    assert output.startswith("shardloss._backends.reference")
    assert output.count("slow reference back end") == 1 and "C++17 compiler" in output


def test_importing_starts_and_patches_nothing():
    script = """
import sys, torch
def state():
    return dict(vars(torch.nn.functional)), torch._C._dispatch_dump("aten::cross_entropy_loss")
before = state()
import shardloss
logits, target = torch.randn(4, 9, requires_grad=True), torch.zeros(4, dtype=torch.long)
shardloss.cross_entropy(logits, target).backward()
shardloss.linear_cross_entropy(logits, torch.randn(5, 9), target).backward()
assert "triton" not in sys.modules and not torch.cuda.is_initialized()
assert state() == before
from shardloss.integrations import megatron, torchtitan, transformers, verl
assert not {"megatron", "torchtitan", "transformers", "verl", "peft"} & set(sys.modules)
"""
    run(sys.executable, "-c", script)


def test_triton_refuses_cpu_tensors_without_its_interpreter():
    pytest.importorskip("triton")
    with pytest.raises(AssertionError, match="does not take cpu tensors without TRITON_INTERPRET"):
        run(sys.executable, "-c", USE, "", SHARDLOSS_BACKEND="triton", TRITON_INTERPRET="0")
