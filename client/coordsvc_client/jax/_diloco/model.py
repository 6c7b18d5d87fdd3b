"""The layout of DiLoCo's state, and its arithmetic on the devices.

The state is {"local_state", "next_batch", "outer_state", "params"}, with an outer state for each
fragment, and the global parameters. These names are in every checkpoint. Only `local_state` is a
member's own, and only it is ever donated.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._arrays.leaves import WIDE_DTYPES, HostArray
from coordsvc_client.jax._arrays.settings import own_settings
from coordsvc_client.jax._arrays.shards import on_device_of, place
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._diloco.checks import check_params, check_places
from coordsvc_client.jax._diloco.fragments import cut, from_rows
from coordsvc_client.jax._diloco.options import DilocoOptions
from coordsvc_client.jax._diloco.outer import OuterOptimizer
from coordsvc_client.jax._diloco.parking import Parked


class Model:
    """`own` is a member's {"local_state", "params"}. Its first leaves are also the state's."""

    def __init__(self, own: Snapshot, optimizer: Any, options: DilocoOptions) -> None:
        local_state, self._params_structure = own.structure.children()
        self._own_structure, self._counters = own.structure, own.counters
        self._locals, self._alpha = local_state.num_leaves, options.alpha
        params = own.values[self._locals :]
        check_params(params, own.names()[self._locals :], options.fragments)
        self._has_stepped = False
        self._count = len(params)
        loose = (x.sharding for x in own.values if isinstance(x, jax.Array) and not x.committed)
        self._default_place = next(loose, None)
        """Of the program's arrays that are committed to no device."""
        self._is_wide = any(each.dtype.name in WIDE_DTYPES for each in params)
        self._fragments = cut([each.size for each in params], options.fragments)
        self._outer = [
            OuterOptimizer(optimizer, self._params_structure, each) for each in self._fragments
        ]

    def state_from(self, local: Snapshot, params: Snapshot) -> Snapshot:
        """Before any outer step, with the local state of one and the last leaves of the other."""
        with self._settings():
            copies = _copies(params.values[-self._count :])
            pairs = zip(self._outer, self._fragments, strict=True)
            outer_state = [outer.init(copies[leaves]) for outer, leaves in pairs]
        local_state = self._own_structure.children()[0].unflatten(local.values[: self._locals])
        tree = {
            "local_state": local_state,
            "next_batch": 0,
            "outer_state": outer_state,
            "params": self._params_structure.unflatten(copies),
        }
        return self.with_local_state(Snapshot.of(tree, params.step), local)

    def params(self, state: Snapshot) -> Any:
        return self._params_structure.unflatten(state.values[-self._count :])

    def next_batch(self, state: Snapshot) -> int:
        return int(state.values[self._locals])

    def in_common(self, state: Snapshot) -> Snapshot:
        return Snapshot.of(self._tree(state) | {"local_state": None}, state.step)

    def with_local_state(self, state: Snapshot, of: Snapshot) -> Snapshot:
        values = of.values[: self._locals] + state.values[self._locals :]
        return replace(state, values=values, initial_dtypes=of.initial_dtypes)

    def with_common(self, state: Snapshot, common: Snapshot) -> Snapshot:
        return replace(state, values=state.values[: self._locals] + common.values)

    def local_state(self, state: Snapshot) -> Snapshot:
        structure, values = self._own_structure.children()[0], state.values[: self._locals]
        return Snapshot(state.step, structure, values, initial_dtypes=state.initial_dtypes)

    def on_devices(self, parked: Parked) -> Snapshot:
        with own_settings(), on_device_of(self._default_place):
            return parked.on_devices()

    def own_from(self, state: Snapshot) -> Snapshot:
        """With a copy of the global parameters."""
        with self._settings():
            values = state.values[: self._locals] + _copies(state.values[-self._count :])
        dtypes, counters = state.initial_dtypes, self._counters
        return Snapshot(0, self._own_structure, values, initial_dtypes=dtypes, counters=counters)

    def check_step(self, state: Snapshot, own: Snapshot) -> None:
        """A step must leave the parameters such that the global ones can be set against them."""
        for index in (each for each in own.initial_dtypes if each >= self._locals):
            leaf = own.leaves()[index]
            raise InvalidRequest(
                f"inner_fn has turned {leaf.name!r} from {leaf.initial_dtype} into {leaf.dtype}; "
                "give params the dtypes that a step leaves them with"
            )
        if not self._has_stepped:
            self._has_stepped, params = True, slice(-self._count, None)
            check_places(state.values[params], own.values[params], own.names()[params])

    def delta(self, state: Snapshot, own: Snapshot, fragment: int) -> list[Any]:
        with self._settings():
            return list(_difference(self._leaves(state, fragment), self._leaves(own, fragment)))

    def outer_step(self, state: Snapshot, fragment: int, mean: HostArray) -> Snapshot:
        tree, old = self._tree(state), self._leaves(state, fragment)
        params, outer_state = state.values[-self._count :], tree["outer_state"]
        with self._settings():
            pairs = zip(from_rows(mean, old), old, strict=True)
            gradient = [place(data, like.sharding, like.committed) for data, like in pairs]
            stepped = self._outer[fragment].step(gradient, outer_state[fragment], old)
        params[self._fragments[fragment]], outer_state[fragment] = stepped
        values = [*state.values[: self._locals + 1], *jax.tree.leaves(outer_state), *params]
        return replace(state, values=values)

    def moved_on(self, state: Snapshot, step: int, next_batch: int) -> Snapshot:
        values = [*state.values[: self._locals], next_batch, *state.values[self._locals + 1 :]]
        return replace(state, step=step, values=values)

    def merged(self, state: Snapshot, own: Snapshot, fragment: int) -> Snapshot:
        """The member's own parameters, after that fragment's outer step."""
        params, old = own.values[self._locals :], self._leaves(own, fragment)
        with self._settings():
            mixed = _mix(self._leaves(state, fragment), old, self._alpha)
            # Where inner_fn left them, or it would compile again.
            params[self._fragments[fragment]] = [
                jax.device_put(new, like.sharding) if getattr(like, "committed", False) else new
                for new, like in zip(mixed, old, strict=True)
            ]
        return replace(own, values=own.values[: self._locals] + params)

    def _leaves(self, of: Snapshot, fragment: int) -> list[Any]:
        return of.values[-self._count :][self._fragments[fragment]]

    def _tree(self, state: Snapshot) -> dict[str, Any]:
        tree: dict[str, Any] = state.structure.unflatten(state.values)
        return tree

    @contextmanager
    def _settings(self) -> Iterator[None]:
        with own_settings(x64=self._is_wide), on_device_of(self._default_place):
            yield


def _copies(values: Sequence[Any]) -> list[Any]:
    return [jax.device_put(x, may_alias=False) if isinstance(x, jax.Array) else x for x in values]


@jax.jit
def _difference(shared: list[Any], own: list[Any]) -> list[Any]:
    def one(x: Any, y: Any) -> Any:
        wide = jnp.promote_types(x.dtype, jnp.float32)
        # An infinity that has not moved, as in a mask, must not become NaN.
        return jnp.where(x == y, 0, x.astype(wide) - y.astype(wide)).astype(jnp.float32)

    return [*map(one, shared, own)]


@jax.jit(static_argnames="alpha")
def _mix(shared: list[Any], own: list[Any], alpha: float) -> list[Any]:
    def one(x: Any, y: Any) -> Any:
        wide = jnp.promote_types(x.dtype, jnp.float32)
        return ((1 - alpha) * x.astype(wide) + alpha * y.astype(wide)).astype(x.dtype)

    return [*map(one, shared, own)] if alpha else [*map(jnp.copy, shared)]
