"""`python -m shardloss`, where one rank compiles each kernel and the others find it on the disk."""

import fcntl
import runpy
import sys

import torch._inductor.config
import triton.compiler


def in_turn(function):
    def locked(*arguments, **options):
        with open(__file__) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return function(*arguments, **options)

    return locked


if __name__ == "__main__":
    triton.compiler.compile = in_turn(triton.compiler.compile)
    if ptxrun := sys.modules.get("ptxrun"):
        ptxrun._build = in_turn(ptxrun._build)
        torch._inductor.config.inplace_buffers = False  # they race under the emulator
    runpy.run_module("shardloss", run_name="__main__")
