"""From image files to one sorted uint8 array."""

import io
import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError

from .._core.files import refuse_pointer
from .._core.memory import require
from .._core.progress import track
from .samples import NamedImageSet, Sample

MAX_PIXELS = 80_000_000  # just below where Pillow's own guard begins to warn
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
EXIF = b"Exif\0\0"
_T = Image.Transpose
TURNS = {2: _T.FLIP_LEFT_RIGHT, 3: _T.ROTATE_180, 4: _T.FLIP_TOP_BOTTOM, 5: _T.TRANSPOSE}
TURNS |= {6: _T.ROTATE_270, 7: _T.TRANSVERSE, 8: _T.ROTATE_90}  # by EXIF's orientation
BATCH_BYTES, BATCH_IMAGES = 2**21, 256

Decoded = tuple[str | int | None, str, np.ndarray]  # label, file name, pixels


def _upright(image: Image.Image) -> Image.Image:
    """Only the orientation is read: `ImageOps.exif_transpose` also writes every other tag."""
    try:
        turn = TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a broken block can raise anything, and the pixels are still sound
        turn = None
    return image if turn is None else image.transpose(turn)


def _open(data: bytes) -> Image.Image:
    """The upright RGB picture in a file, whose format is told from its contents."""
    image: Image.Image
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:  # a JPEG's EXIF is read on opening, so hide it until then
        image = Image.open(io.BytesIO(data.replace(EXIF, b"hidden", 1)), formats=["JPEG"])
        image.info["exif"] = data[data.index(EXIF) :]
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    deep = any(";16" in str(tile[3]) and image.mode[0] == "R" for tile in image.tile)  # type: ignore
    image.load()
    image, faint = _upright(image), deep and not np.asarray(image)[..., :3].any()
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, whose range is unknown")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65535:
            raise ValueError("its pixels are signed or 32-bit numbers, whose range is unknown")
        if 256 <= values.max() < 4096:
            warnings.warn(
                "some 16-bit images use at most 12 bits, and load nearly black", stacklevel=1
            )
        image, faint = Image.fromarray((values >> 8).astype(np.uint8)), 0 < values.max() < 256
    if faint:
        raise ValueError(
            "it has 16 bits a channel but no value above 255, so it would load as black; "
            "scale it to the full range, or save it with 8 bits"
        )
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def decode(data: bytes | np.ndarray, size: int, where: str) -> np.ndarray:
    """The central square of a file or an RGB array, resized to (size, size, 3)."""
    try:
        image = Image.fromarray(data) if isinstance(data, np.ndarray) else _open(data)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(f"{where} is too large: the limit is {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        refuse_pointer(bytes(data), where)
        cause = f"it is truncated, or none of {', '.join(FORMATS)}" if len(data) else "it is empty"
        raise ValueError(f"cannot decode the image {where}: {cause}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ValueError(f"cannot decode the image {where}: {error}") from error
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    box = left, top, left + side, top + side
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, box))


def _check_room(count: int, size: int) -> None:
    """Sorting holds the pixels twice."""
    what = f"loading {count:,} images at size {size}"
    require(2 * count * size * size * 3, torch.device("cpu"), what, "Use a smaller size or a split")


def _decode_all(samples: Iterable[Sample], size: int) -> Iterator[Decoded]:
    """Decode in order. This thread reads, a little ahead of those that decode."""

    def work(batch: list[tuple[Sample, bytes | np.ndarray]]) -> list[Decoded]:
        return [(s.label, s.name, decode(data, size, s.where)) for s, data in batch]

    workers = min(8, os.cpu_count() or 1)
    pending: deque[Future[list[Decoded]]] = deque()
    batch, weight = [], 0
    with ThreadPoolExecutor(workers) as pool:
        for count, sample in enumerate(track(samples, "Decoding"), 1):
            data = sample.data() if callable(sample.data) else sample.data
            batch.append((sample, data))
            weight += len(data)
            if weight >= BATCH_BYTES or len(batch) == BATCH_IMAGES:
                _check_room(count, size)
                pending.append(pool.submit(work, batch))
                batch, weight = [], 0
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        _check_room(len(batch), size)
        pending.append(pool.submit(work, batch))
        while pending:
            yield from pending.popleft().result()


def assemble(samples: Iterable[Sample], size: int) -> NamedImageSet:
    """Decode the samples, sorted by class and then by file name; ties keep their order."""
    if isinstance(samples, Sized):
        _check_room(len(samples), size)
    rows = list(_decode_all(samples, size))
    # Classes that have only numbers are padded, so that their names sort as the numbers do.
    width = max(len(str(label)) if isinstance(label, int) else 0 for label, _, _ in rows)
    kinds = [f"{label:0{width}}" if isinstance(label, int) else label or "" for label, _, _ in rows]
    order = sorted(range(len(rows)), key=lambda i: (kinds[i], rows[i][1]))
    images, names = np.stack([rows[i][2] for i in order]), [rows[i][1] for i in order]
    if rows[0][0] is None:
        return images, np.full(len(rows), -1, np.int64), [], names
    classes, labels = np.unique([kinds[i] for i in order], return_inverse=True)
    return images, labels.astype(np.int64), classes.tolist(), names
