"""Builds the CPU kernels with ninja. It needs neither torch nor a CUDA toolkit."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# No -ffast-math: the kernels rely on infinities, NaN and the order of additions.
FLAGS = "-std=c++17 -O3 -fPIC -fvisibility=hidden -fno-trapping-math -fno-exceptions -Wall -Wextra"
LIMITED_API = "-DPy_LIMITED_API=0x030A0000"
X86_SETS = {
    # GCC 12 warns of the undefined vectors inside its own AVX-512 intrinsics.
    "avx512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -Wno-uninitialized",
    "avx2": "-mavx2 -mfma -mf16c",
}


def ninja_file(target: Path) -> str:
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    includes = shlex.quote("-I" + sysconfig.get_paths()["include"])
    objects = {
        "module.o": ("module.cpp", f"{includes} {LIMITED_API}" + " -DSHARDLOSS_X86" * x86),
        "plan.o": ("plan.cpp", f"{includes} {LIMITED_API}"),
    }
    for name in ("merge", "ledger"):
        objects[f"{name}.o"] = (f"{name}.cpp", "-ffp-contract=off")
    for name, flags in {**(X86_SETS if x86 else {}), "portable": ""}.items():
        for kind in ("row", "pair"):
            objects[f"{kind}_{name}.o"] = (f"{kind}_kernels.cpp", f"{flags} -DSHARDLOSS_SET={name}")

    def escaped(path: Path) -> str:
        return str(path.resolve()).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")

    def from_environment(name: str, default: str = "") -> str:
        return os.environ.get(name, default).replace("$", "$$")

    compiler = from_environment("CXX", "c++")
    shared = "-bundle -undefined dynamic_lookup" if sys.platform == "darwin" else "-shared"
    lines = [
        "rule compile",
        f"  command = {compiler} {FLAGS} $flags {from_environment('CXXFLAGS')}"
        " -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "rule link",
        f"  command = {compiler} {shared} $in {from_environment('LDFLAGS')} -o $out",
        f"build {escaped(target)}: link {' '.join(objects)}",
    ]
    for name, (source, flags) in objects.items():
        lines += [f"build {name}: compile {escaped(Path('csrc', source))}", f"  flags = {flags}"]
    return "\n".join(lines) + "\n"


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        target, folder = Path(self.get_ext_fullpath(ext.name)), Path(self.build_temp)
        target.parent.mkdir(parents=True, exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text(ninja_file(target))
        beside_python = shutil.which("ninja", path=sysconfig.get_path("scripts"))
        try:
            subprocess.run([beside_python or "ninja", "-C", str(folder)], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            target.unlink(missing_ok=True)  # an earlier build's binary must not be shipped
            raise CompileError(f"the CPU kernels did not build: {error}") from error


# The links to these folders under python/ serve a checkout alone: an sdist does not hold them.
LINKED = {"shardloss.triton_kernels": "triton_kernels", "shardloss._bench": "bench/harness"}
PACKAGES = find_packages("python", exclude=[f"{package}*" for package in LINKED])
for package, folder in LINKED.items():
    PACKAGES += [package, *(f"{package}.{name}" for name in find_packages(folder))]

setup(
    packages=PACKAGES,
    # A top-level triton_kernels would collide with Triton's own package of that name.
    package_dir={"": "python", **LINKED},
    ext_modules=[
        Extension(
            "shardloss._cpu_kernels",
            sources=sorted(map(str, Path("csrc").glob("*.cpp"))),
            py_limited_api=True,
            optional=True,  # without a compiler, the reference back end serves
        )
    ],
    cmdclass={"build_ext": NinjaBuild},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
