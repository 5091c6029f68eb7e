import os
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ImageFile

from chanattn_mini.data import cache as store
from chanattn_mini.data import decode, load_images


@pytest.fixture
def decoded(monkeypatch):
    """The images that have been decoded so far."""
    seen, original = [], decode.decode
    monkeypatch.setattr(decode, "decode", lambda *args: seen.append(args[2]) or original(*args))
    return seen


@pytest.fixture(autouse=True, params=[store.MAPPED, 2000], ids=["copied", "mapped"])
def either_way_of_reading(request, monkeypatch):
    monkeypatch.setattr(store, "MAPPED", request.param)


def test_a_second_load_decodes_nothing_and_is_a_fresh_copy(toy, decoded):
    toy.tables()
    for _ in range(3):
        toy.check(loaded := load_images(toy.root, size=8))
        loaded[0][:] = 0
    assert len(decoded) == 12
    assert load_images(toy.root, size=4)[0].shape == (12, 4, 4, 3)


def test_an_edit_that_keeps_size_and_date_is_seen(toy, cache):
    path = toy.write("cat/a.bmp", toy.encode(toy.images[0], "BMP"))
    load_images(toy.root, size=8)
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # until the file system's clock ticks
        path.write_bytes(toy.encode(toy.images[1], "BMP"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (load_images(toy.root, size=8)[0] == toy.images[1]).all()
    assert len(list(cache.rglob("*.npz"))) == 1


@pytest.mark.parametrize("container", [None, "tar"])
def test_renamed_and_removed_files_are_seen(toy, container):
    def load():
        return load_images(toy.pack(container) if container else toy.root)

    toy.folders()
    load()
    (toy.root / "val/n01").rename(toy.root / "val/n05")
    assert load()[2] == ["n02", "n03", "n04", "n05"]
    (toy.root / "val/n05" / toy.names[0]).unlink()
    assert len(load()[0]) == 11


@pytest.mark.parametrize("damage", ["emptied", "halved", "one byte"])
def test_a_damaged_entry_is_replaced(toy, cache, decoded, damage):
    load_images(toy.tables(), size=8)
    (entry,) = cache.rglob("*.npz")
    data = bytearray(entry.read_bytes())
    data[data.index(toy.images[5].tobytes())] ^= 1
    entry.write_bytes(data[: {"emptied": 0, "halved": len(data) // 2, "one byte": None}[damage]])
    for _ in range(2):
        toy.check(load_images(toy.root, size=8))
    assert len(decoded) == 24


def test_an_interrupted_write_leaves_nothing(toy, cache, monkeypatch):
    def interrupt(file, **arrays):
        file.write(b"PK")
        raise KeyboardInterrupt

    monkeypatch.setattr(np, "savez", interrupt)
    with pytest.raises(KeyboardInterrupt):
        load_images(toy.tables())
    assert not [path for path in cache.rglob("*") if path.is_file()]


def test_another_version_is_not_read(toy, decoded, monkeypatch):
    load_images(toy.tables())
    monkeypatch.setattr(store, "VERSION", store.VERSION + 1)
    load_images(toy.root)
    assert len(decoded) == 24


def test_images_that_pillow_may_have_padded_are_not_kept(toy, cache, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    load_images(toy.tables())
    assert not list(cache.rglob("*.npz"))


def test_an_unwritable_cache_only_warns(toy, monkeypatch):
    monkeypatch.setenv("CHANATTN_CACHE", str(toy.tables() / "train.csv" / "cache"))
    with pytest.warns(UserWarning, match="cannot cache the images"):
        toy.check(load_images(toy.pack("tar"), size=8))


def test_a_cache_inside_the_source_is_no_part_of_it(toy, decoded, monkeypatch):
    monkeypatch.setenv("CHANATTN_CACHE", str(toy.folders(split_level=False) / "cache"))
    for _ in range(2):
        toy.check(load_images(toy.root, size=8))
    assert len(decoded) == 12


@pytest.mark.parametrize(
    ("platform", "base"), [("linux", "xdg"), ("win32", "local"), ("darwin", "~/Library/Caches")]
)
def test_the_default_folder(monkeypatch, platform, base):
    monkeypatch.delenv("CHANATTN_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", "xdg")
    monkeypatch.setenv("LOCALAPPDATA", "local")
    monkeypatch.setattr(sys, "platform", platform)
    assert store.cache_folder() == Path(base).expanduser() / "chanattn_mini"
