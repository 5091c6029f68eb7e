import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import torch
from torch.testing import assert_close

import chanattn_mini as ca

SCRIPT = str(Path(__file__).with_name("two_processes.py"))


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([*launcher, *arguments], check=True, timeout=300, env=os.environ | loopback)


def test_uneven_shards_equal_one_process(tmp_path):
    torchrun(SCRIPT, str(tmp_path))
    expected = runpy.run_path(SCRIPT)["results"](slice(None))
    for rank in (0, 1):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, atol=1e-10, rtol=0)


def test_command_line_shares_out_seeds(tmp_path):
    torchrun("-m", "chanattn_mini", "run", "kernel_error", "--out", str(tmp_path), "--device=cpu")
    shared = ca.load_record(tmp_path / "kernel_error.json")
    alone = ca.run_study("kernel_error", device="cpu")
    assert_close(shared.array("sample"), alone.array("sample"), atol=1e-6, rtol=0)
