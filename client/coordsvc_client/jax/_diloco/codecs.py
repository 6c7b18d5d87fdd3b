"""How a delta travels: rows of float32 values, each encoded by itself into bytes."""

import jax.numpy as jnp
import numpy as np

from coordsvc_client.jax._arrays.leaves import HostArray
from coordsvc_client.jax._diloco.options import Compress

ROW = 256


class Codec:
    """Sends the values as they are."""

    row_bytes = 4 * ROW
    is_lossy = False

    def encode(self, values: HostArray) -> HostArray:
        return values.view(np.uint8)

    def decode(self, data: HostArray) -> HostArray:
        return data.view(np.float32)


class _Bfloat16(Codec):
    row_bytes = 2 * ROW
    is_lossy = True

    def encode(self, values: HostArray) -> HostArray:
        return values.astype(jnp.bfloat16).view(np.uint8)

    def decode(self, data: HostArray) -> HostArray:
        return np.asarray(data.view(jnp.bfloat16), np.float32)


class _Int8(Codec):
    """Each row has its own scale, so one large value spoils only its neighbours."""

    _ROW = np.dtype([("scale", np.float32, (1,)), ("levels", np.int8, ROW)])
    row_bytes = _ROW.itemsize
    is_lossy = True

    def encode(self, values: HostArray) -> HostArray:
        rows = np.empty(len(values), self._ROW)
        rows["scale"] = scale = np.abs(values).max(axis=1, keepdims=True) / 127
        rows["levels"] = np.rint(values / np.maximum(scale, np.finfo(np.float32).tiny))
        return rows.view(np.uint8).reshape(-1, self.row_bytes)

    def decode(self, data: HostArray) -> HostArray:
        rows = data.view(self._ROW)[:, 0]
        values: HostArray = rows["levels"] * rows["scale"]
        return values


CODECS: dict[Compress | None, Codec] = {None: Codec(), "bfloat16": _Bfloat16(), "int8": _Int8()}
