"""The work of test_distributed.py: run alone for the reference, or under torchrun."""

import sys

import torch
import torch.distributed as dist

import chanattn_mini as ca


def results(rows):
    X = ca.sample_sphere(53, 4, seed=0, dtype=torch.float64)
    y, out = X[:, :2] ** 2, {}
    for m in (20, 90):
        net = ca.XCANetwork(ca.sample_weights(m, 4, seed=0, dtype=X.dtype), X[:30], outputs=2)
        path = ca.spectral_path(net, X[rows], y[rows], sharded=True)
        history = ca.train(net, X[rows], y[rows], steps=20, sharded=True)
        out[m] = path.predict(X, 100), path.train_loss(100), history.train_loss, net.state_dict()
    out["kernel"] = ca.spectral_path(ca.relu_kernel, X[rows], y[rows], sharded=True).predict(X, 9)
    record = ca.run_study("kernel_error", seed=range(3), size=[20], device="cpu")
    return out | {"study": torch.tensor(record.array("vanilla"))}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.save(results(slice(12, None) if rank else slice(12)), f"{sys.argv[1]}/{rank}.pt")
    dist.destroy_process_group()
