"""One copy of a checkpoint on disk: `arrays/`, which Orbax writes, and `manifest.json`.

The manifest describes the leaves and lists every file with its checksum. So a copy proves by
itself that it is whole, however it has been shipped.
"""

import json
import math
import os
import re
import threading
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from coordsvc_client.jax._arrays.leaves import HostArray, Leaf
from coordsvc_client.jax._arrays.shards import row_count, to_host
from coordsvc_client.jax._arrays.snapshot import Snapshot, leaves_from_json, leaves_to_json
from coordsvc_client.jax._errors import CheckpointError, Damaged, Incomplete

FORMAT = 1
_MANIFEST = "manifest.json"
_ARRAYS = "arrays"
# Orbax lacks some of the others, and which ones depends on its release, so they are kept as bytes.
_ORBAX_DTYPES = {
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
}
_orbax = threading.Lock()  # It numbers its operations with a counter that the process shares.


def write_copy(folder: Path, state: Snapshot, seed: int | None) -> None:
    leaves = state.leaves()
    names = _array_names(leaves)
    folder.mkdir(parents=True)
    (folder / _MANIFEST).touch()
    if names:
        arrays = {name: _as_stored(to_host(state.values[index])) for index, name in names.items()}
        with _orbax, ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
            checkpointer.save(folder / _ARRAYS, arrays)
    files = sorted(path for path in (folder / _ARRAYS).rglob("*") if path.is_file())
    contents = {
        "step": state.step,
        "seed": seed,
        "leaves": leaves_to_json(leaves),
        "arrays": {name: index for index, name in names.items()},
        "files": {path.relative_to(folder).as_posix(): _checksum(path) for path in files},
    }
    # This fails if the folder was cleared away meanwhile, and Orbax has made half of it anew.
    with (folder / _MANIFEST).open("r+", encoding="utf-8") as file:
        json.dump({"format": FORMAT, "checksum": _seal(contents), "contents": contents}, file)
    for path in (*folder.rglob("*"), folder):
        flush(path)


def check_copy(folder: Path, step: int) -> dict[str, Any]:
    """Returns the manifest's contents, or raises `Damaged`."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise CheckpointError(
                f"the checkpoint of step {step} has format {manifest['format']}, and this release "
                f"reads up to format {FORMAT}; upgrade coordsvc"
            )
        contents: dict[str, Any] = manifest["contents"]
        if manifest["checksum"] != _seal(contents) or contents["step"] != step:
            raise Damaged(f"its {_MANIFEST} has been changed, or is that of another step")
        for name, checksum in contents["files"].items():
            if (folder / name).stat().st_size < int(checksum.partition(":")[0]):
                raise Incomplete(f"its file {name} is cut short")
            if _checksum(folder / name) != checksum:
                raise Damaged(f"its file {name} has been changed")
    except FileNotFoundError as error:
        raise Incomplete(f"it lacks the file {os.path.relpath(error.filename, folder)}") from None
    except json.JSONDecodeError:
        raise Incomplete(f"its {_MANIFEST} is cut short") from None
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"its {_MANIFEST} has been changed") from None
    return contents


def read_copy(folder: Path, contents: dict[str, Any], like: Snapshot) -> Snapshot:
    try:
        leaves = leaves_from_json(contents["leaves"])
    except ValueError as error:
        raise Damaged(f"in its {_MANIFEST}, {error}") from None
    names = {index: name for name, index in contents["arrays"].items()}
    arrays: dict[str, Any] = {}

    def read(index: int, rows: range) -> HostArray:
        if not arrays:  # Only now, when the leaves are known to fit.
            arrays.update(_restore_arrays(folder, {name: leaves[at] for at, name in names.items()}))
        leaf = leaves[index]
        stored = np.asarray(arrays[names[index]], _stored_form(leaf)[1])
        if rows.stop == row_count(leaf.shape):
            del arrays[names[index]]
        whole = stored.view(jnp.dtype(leaf.dtype)).reshape(leaf.shape)
        return whole[rows.start : rows.stop] if leaf.shape else whole

    return like.replaced(
        contents["step"], leaves, f"the checkpoint of step {contents['step']}", read
    )


def flush(path: Path) -> None:
    """A preempted machine is switched off, and what is only in its page cache is lost."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot flush a directory.
            raise
    finally:
        os.close(descriptor)


def _restore_arrays(folder: Path, leaves: dict[str, Leaf]) -> Any:
    forms = {name: _stored_form(leaf) for name, leaf in leaves.items()}
    blanks = {name: np.broadcast_to(np.zeros((), dt), shape) for name, (shape, dt) in forms.items()}
    try:
        with _orbax, ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
            return checkpointer.restore(folder / _ARRAYS, args=ocp.args.StandardRestore(blanks))
    except Exception:
        if folder.exists():
            raise
        raise Damaged("it was deleted while it was being read") from None


def _as_stored(array: HostArray) -> HostArray:
    return array if array.dtype.name in _ORBAX_DTYPES else array.reshape(-1).view(np.uint8)


def _stored_form(leaf: Leaf) -> tuple[tuple[int, ...], np.dtype[Any]]:
    dtype = jnp.dtype(leaf.dtype)
    if leaf.dtype in _ORBAX_DTYPES:
        return leaf.shape, dtype
    return (math.prod(leaf.shape) * dtype.itemsize,), np.dtype(np.uint8)


def _array_names(leaves: Sequence[Leaf]) -> dict[int, str]:
    """Orbax makes paths of them, and refuses empty arrays."""
    names: dict[str, int] = {}
    for index, leaf in enumerate(leaves):
        if leaf.has_data:
            name = re.sub(r"[^\w.-]|^\.|\.$|__lock$", "_", leaf.name, flags=re.ASCII)[-200:]
            names[f"{name}~{index}" if name in names else name] = index
    return {index: name for name, index in names.items()}


def _checksum(path: Path) -> str:
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return f"{size}:{crc:08x}"


def _seal(contents: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(contents, sort_keys=True).encode()):08x}"
