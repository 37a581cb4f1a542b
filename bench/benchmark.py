"""`python -m shardloss bench`, from a checkout in which shardloss need not be installed.

python bench/benchmark.py loss                                     # one GPU
torchrun --standalone --nproc-per-node 8 bench/benchmark.py loss   # several
torchrun --standalone --nproc-per-node 2 bench/benchmark.py cpu
"""

import argparse
import sys

import checkout  # noqa: F401

from shardloss._commands.bench import run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=run.SUMMARY)
    run.add_arguments(parser)
    sys.exit(run.main(parser, parser.parse_args()))
