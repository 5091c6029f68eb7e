"""A study's results as plain JSON, with what is needed to repeat the run."""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np

from .files import PathLike, atomic_write, check_version, refuse_pointer

FORMAT, VERSION = "chanattn_mini.record", 1


class Record(dict[str, Any]):
    """A dict with the keys ``study``, ``scale``, ``settings``, ``grid``, ``cells`` and ``run``.

    ``grid`` maps each axis to its values, and ``cells`` holds one dict per combination: the axes'
    values and the results. ``run`` holds the command, commit, hardware, versions and duration.
    ``axes`` lists the grid's keys, so that their order survives a tool that sorts JSON.
    """

    recorded = False  # read from a file, and not computed just now

    def array(self, field: str, **fixed: Any) -> np.ndarray:
        """``field`` over the axes that are not fixed, in the grid's order; seeds come first."""
        axes = dict(self["grid"])
        for axis, value in fixed.items():
            if value not in axes.get(axis, ()):
                raise KeyError(f"{axis}={value!r} is not in this record's grid, {self['grid']}")
            axes[axis] = [value]
        cells = {tuple(cell[axis] for axis in axes): cell for cell in self["cells"]}
        values = np.array([cells[key][field] for key in itertools.product(*axes.values())], float)
        shape = [len(axes[axis]) for axis in axes if axis not in fixed]
        return values.reshape((*shape, *values.shape[1:]))

    def axis(self, name: str) -> np.ndarray:
        """The values along one axis of the grid."""
        return np.array(self["grid"][name])

    @property
    def label(self) -> str:
        """What to print on a figure of this record."""
        count = len(self["grid"].get("seed", ()))
        seeds = "1 seed" if count == 1 else f"{count} seeds"
        kind = "Recorded" if self.recorded else "Live"
        return f"{kind} run of '{self['study']}', {self['scale']} scale, {seeds}"


def write_json(data: dict[str, Any], path: PathLike) -> None:
    """Write atomically, with the format's name and version, one line per cell."""

    def text(value: Any) -> str:
        return json.dumps(value, allow_nan=False, separators=(",", ":"))

    def entry(key: str, value: Any) -> str:
        body = "[\n" + ",\n".join(map(text, value)) + "\n]" if key == "cells" else text(value)
        return f"{text(key)}:{body}"

    whole = {"format": FORMAT, "format_version": VERSION, **data}
    with atomic_write(path) as scratch:
        scratch.write_text("{\n" + ",\n".join(map(entry, whole, whole.values())) + "\n}\n", "utf-8")


def read_record(path: PathLike) -> Record:
    """Read what `write_json` wrote, or say why the file is something else."""
    refuse_pointer(path, path)
    try:
        data = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is cut short or is not JSON: {error}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f"{path} is not a chanattn_mini record")
    check_version(path, data.get("format_version"), VERSION)
    missing = {"study", "scale", "settings", "axes", "grid", "cells", "run"} - data.keys()
    if missing:
        raise ValueError(f"{path} is damaged: it has no {', '.join(sorted(missing))}")
    if sorted(data["axes"]) != sorted(data["grid"]):
        raise ValueError(f"{path} is damaged: its axes are not those of its grid")
    record = Record(data, grid={axis: data["grid"][axis] for axis in data["axes"]})
    record.recorded = True
    return record
