import os
import pickle
import struct

import numpy as np
import pytest

from chanattn_mini.data import load_images

NAME = "mini-imagenet-cache-val.pkl"
IMAGES = np.zeros((2, 4, 4, 3), np.uint8)


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("order", "CF")
def test_every_protocol(toy, protocol, order):
    images = np.asarray(toy.images[:3], order=order)
    content = {b"image_data": images, b"class_dict": {b"n01": np.arange(3, dtype=">i4")}}
    toy.check(load_images(toy.write(NAME, pickle.dumps(content, protocol)), size=8), "val")


def test_a_python_2_pickle(toy):
    def text(value):  # Python 2's str, which Python 3 never writes
        return pickle.BINSTRING + struct.pack("<i", len(value)) + value

    dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\0K\1\x87R(K\3" + text(b"|")
    dtype += b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + text(b"b")
    array += b"\x87R(K\1(K\3K\10K\10K\3t" + dtype + b"\x89" + text(toy.images[:3].tobytes()) + b"tb"
    groups = b"}" + text(b"n01") + b"](K\0K\1K\2es"
    data = b"\x80\2}(" + text(b"image_data") + array + text(b"class_dict") + groups + b"u."
    toy.check(load_images(toy.write("mini-imagenet-cache-validation.pkl", data), size=8), "val")


def test_classes_without_names_sort_as_numbers(toy):
    images, labels, classes = load_images(toy.category_pickles(named=False), size=8)
    assert classes == ["00", "04", "08", "12"]
    assert (images == toy.images).all() and (labels == toy.labels).all()


def test_the_further_images_load_only_by_name(toy):
    extra = toy.category_pickles() / "miniImageNet_category_split_train_phase_val.pickle"
    toy.check(load_images(toy.root, size=8, split="val"), "val")
    toy.check(load_images(extra, size=8), "train")


def test_two_copies_of_a_split_are_refused(toy):
    toy.cache_pickles()
    with pytest.raises(ValueError, match="has one split twice"):
        load_images(toy.category_pickles())


def test_a_pickle_cannot_call_anything_else(toy, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(ValueError, match=rf"{NAME}: it asks for \w+\.mkdir, which is not allowed"):
        load_images(toy.write(NAME, pickle.dumps(Call())))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n<!DOCTYPE html><title>Quota exceeded</title>", "an HTML page"),
        (b"", "empty or truncated"),
        (pickle.dumps({"data": IMAGES})[:-60], "truncated"),
        ([1, 2], "must be a dict with image_data"),
        ({"data": np.array([None]), "labels": [0]}, "dtype object are not allowed"),
        ({"data": IMAGES / 255, "labels": [0, 1]}, "must be uint8 .* got float64"),
        ({"data": IMAGES.transpose(0, 3, 1, 2), "labels": [0, 1]}, r"got uint8 \(2, 3, 4, 4\)"),
        ({"data": IMAGES, "labels": [0]}, "2 images but 1 labels"),
        ({"data": IMAGES, "labels": [0.5, 1]}, "labels must be a list of integers"),
        ({"image_data": IMAGES, "class_dict": {"a": [0, 1], "b": []}}, "class b is empty"),
        ({"image_data": IMAGES, "class_dict": {"a": [0, -1]}}, "row -1 of class a is not among"),
        ({"image_data": IMAGES, "class_dict": {"a": [0], "b": [0]}}, "listed twice"),
        ({"image_data": IMAGES, "class_dict": {}}, "class_dict is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_pickles_name_the_file_and_the_cause(toy, content, cause):
    toy.write(NAME, content if isinstance(content, bytes) else pickle.dumps(content))
    with pytest.raises(ValueError, match=f"{NAME}: .*{cause}"):
        load_images(toy.root)
