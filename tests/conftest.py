"""Shared fixtures. ``pytest --device cuda`` runs the numerical tests on another device."""

import pytest
import torch
from hypothesis import settings

import chanattn_mini as ca

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the torch device to test on")


@pytest.fixture(scope="session")
def device(request):
    return ca.resolve_device(request.config.getoption("--device"))


@pytest.fixture(scope="session")
def sphere(device):
    def draw(n, d, seed=0, dtype=torch.float64):
        return ca.sample_sphere(n, d, seed=seed, dtype=dtype, device=device)

    return draw


@pytest.fixture(scope="session")
def weights(device):
    def draw(m, d, seed=0, dtype=torch.float64):
        return ca.sample_weights(m, d, seed=seed, dtype=dtype, device=device)

    return draw


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("CHANATTN_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    """The folder of a DINOv2 model with one small layer of random weights."""
    from transformers import Dinov2Config, Dinov2Model

    folder = tmp_path_factory.mktemp("dinov2")
    config = Dinov2Config(hidden_size=24, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    config.patch_size = 14  # as published; older releases default to 16
    with torch.random.fork_rng():
        torch.manual_seed(0)
        Dinov2Model(config).save_pretrained(folder)
    return folder


@pytest.fixture(params=["4GB", "600kB"], ids=["roomy", "tight"])
def any_budget(request):
    """Once in one block, and once in many that divide nothing."""
    with ca.memory_budget(request.param):
        yield
