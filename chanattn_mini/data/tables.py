"""``images/`` with ``train.csv``, ``val.csv`` and ``test.csv``, as people save them."""

import codecs
import csv
import io
import posixpath
import re
from collections import defaultdict
from itertools import islice

from .samples import SPLITS, Sample, select
from .tree import Tree, compose

HEADER_WITHIN = 50  # rows


def find_tables(tree: Tree) -> dict[str, str]:
    """The CSVs that are named after a split, and their splits."""
    stems = {name: posixpath.basename(name)[:-4].lower() for name in tree.ending(".csv")}
    return {name: SPLITS[stem] for name, stem in stems.items() if stem in SPLITS}


def _text(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252")  # Excel on Windows


def _key(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).lower()


def _loose(name: str) -> str:
    return name.replace("\xa0", " ").casefold()


def _parse(text: str, where: str) -> list[tuple[int, str, str]]:
    for delimiter in ",;\t|":  # the right one is the one that reveals the header
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        headers = ([_key(cell) for cell in row] for row in islice(reader, HEADER_WITHIN))
        if header := next((h for h in headers if {"filename", "label"} <= set(h)), None):
            break
    else:
        raise ValueError(f"{where} has no header 'filename,label'; it begins {text[:40]!r}")
    columns = header.index("filename"), header.index("label")
    rows = []
    for row in reader:
        cells = [cell.strip() for cell in row]
        if not any(cells):
            continue
        filename, label = (cells[i] if i < len(cells) else "" for i in columns)
        if not filename or not label or any(cells[len(header) :]) or "\n" in filename + label:
            raise ValueError(
                f"{where}, line {reader.line_num}: expected a filename and a label, as in the "
                f"header; got {delimiter.join(row)[:80]!r}"
            )
        rows.append((reader.line_num, filename, label))
    if not rows:
        raise ValueError(f"{where} has no rows below its header")
    return rows


def read_table(data: bytes, where: str) -> list[tuple[int, str, str]]:
    r"""The line number, file name and label of each row.

    >>> read_table(b"My images\r\nLabel;Filename\r\n\r\ncat;1.jpg\r\n", "train.csv")
    [(4, '1.jpg', 'cat')]
    """
    try:
        return _parse(compose(_text(data)).replace("\xa0", " "), where)
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{where} is not readable as CSV text: {error}") from None


def table_samples(tree: Tree, images: list[str], split: str | None) -> list[Sample]:
    """The images that the CSVs list. Every row is checked before any image is decoded."""
    by_name = defaultdict(list)
    for name in images:
        by_name[_loose(posixpath.basename(name))].append(name)
    samples, listed = [], dict[str, str]()
    for table in select(find_tables(tree), split, str(tree.source)):
        home, where = table[: table.rfind("/") + 1], tree.where(table)
        for line, filename, label in read_table(tree.read(table), where):
            row, path = f"{where}, line {line}", filename.replace("\\", "/")
            found = [n for n in (f"{home}images/{path}", home + path) if n in tree.files][:1]
            if not found:  # in another folder or letter case
                tail = "/" + _loose(posixpath.normpath(path))
                alike = by_name[posixpath.basename(tail)]
                found = [name for name in alike if _loose(f"/{name}").endswith(tail)]
            if not found:
                raise ValueError(f"{row}: the image {filename} is missing from {tree.source}")
            name = found[0]
            if len(found) > 1:
                raise ValueError(f"{row}: {filename} could be {name} or {found[1]}")
            if name in listed:
                raise ValueError(f"{row}: {filename} is already listed in {listed[name]}")
            listed[name] = row
            samples.append(
                Sample(label, posixpath.basename(name), tree.where(name), tree.files[name])
            )
    return samples
