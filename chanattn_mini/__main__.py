"""The command line: ``python -m chanattn_mini run STUDY``."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from . import __version__, resolve_device
from ._core.distributed import rank_and_size
from .experiments import STUDIES, run_study
from .experiments.runner import SCALES


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {' '.join(message.split())}\n")


def _listing() -> str:
    return "\n".join(f"  {name:<13} {STUDIES[name].summary}" for name in sorted(STUDIES))


def _parser() -> _Parser:
    look: dict = {"epilog": f"studies:\n{_listing()}"}
    look["formatter_class"] = argparse.RawDescriptionHelpFormatter
    parser = _Parser("python -m chanattn_mini", description="Run the book's studies.", **look)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="name the studies")
    run = commands.add_parser("run", help="run a study; write its record and figures", **look)
    run.add_argument("study", metavar="STUDY", choices=sorted(STUDIES))
    run.add_argument("--scale", choices=SCALES, default="quick", help="default: quick")
    run.add_argument("--data", metavar="PATH", help="the data, for a study that needs any")
    run.add_argument("--out", metavar="DIR", type=Path, default="runs", help="default: runs")
    run.add_argument("--device", default="auto", help="default: CUDA if there is one")
    return parser


@contextmanager
def _process_group(device: torch.device) -> Iterator[None]:
    """Join the other processes, if ``torchrun`` started this one."""
    if "WORLD_SIZE" not in os.environ or dist.is_initialized():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    # Only results travel, and a process with fewer seeds may wait long for the others.
    dist.init_process_group("gloo", timeout=timedelta(days=1))
    try:
        yield
    finally:
        dist.destroy_process_group()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    parser = _parser()
    args = parser.parse_args(argv)
    if args.command == "list":
        print(_listing())
        return 0
    try:
        device = resolve_device(args.device)
        with _process_group(device):
            record = run_study(args.study, args.scale, out=args.out, data=args.data, device=device)
            if rank_and_size()[0]:
                return 0
        from . import plots

        print(args.out / f"{args.study}.json")
        for draw in plots.FIGURES[args.study]:
            shared = sum(draw in figures for figures in plots.FIGURES.values()) > 1
            file = args.out / f"{f'{args.study}_' if shared else ''}{draw.__name__}.png"
            draw(record).savefig(file, dpi=150)
            print(file)
    except (ValueError, OSError, MemoryError, ImportError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        print("interrupted: the same command resumes from here", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
