"""The state between two steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import takewhile, zip_longest
from typing import Any

import jax
import numpy as np

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._arrays.aliasing import check_untied, with_own_memory
from coordsvc_client.jax._arrays.counters import Counters
from coordsvc_client.jax._arrays.leaves import (
    HostArray,
    Leaf,
    describe_leaf,
    is_possible,
    leaf_name,
    python_value,
)
from coordsvc_client.jax._arrays.shards import from_host, with_devices
from coordsvc_client.jax._arrays.spanning import Box


@dataclass(frozen=True)
class Snapshot:
    """Holds leaves and no containers, so an attempt that changes a dict in place spoils nothing."""

    step: int
    """The step that is to be run on it."""
    structure: Any
    values: list[Any]
    initial_dtypes: Mapping[int, str] = field(default_factory=dict, kw_only=True)
    """Of the leaves whose dtype a step has changed, by index."""
    counters: Counters = field(default_factory=Counters, kw_only=True, compare=False)

    @classmethod
    def of(cls, state: Any, step: int) -> "Snapshot":
        """If it is only to be `replaced`, its leaves may be abstract.

        Call it in the program's thread, since those may refer to the mesh that is set there.
        """
        values, structure = jax.tree.flatten(state)
        return cls(step, structure, [*map(with_devices, values)])

    @classmethod
    def first(cls, state: Any, step: int) -> "Snapshot":
        """Checks the state with which training starts."""
        first = cls.of(state, step)
        if (name := first.deleted_leaf()) is not None:
            raise InvalidRequest(f"the leaf {name!r} of the state has been donated or deleted")
        first._concrete_leaves()  # Refuses what could not be copied to a joiner.
        check_untied(state, first.values, warn=True)
        return replace(first, values=with_own_memory(first.values), counters=Counters(first.values))

    @property
    def nbytes(self) -> int:
        return sum(getattr(each, "nbytes", 0) for each in self.values)

    def tree(self) -> Any:
        return self.structure.unflatten([_map_numpy(_writable, each) for each in self.values])

    def lend(self) -> Any:
        """The state for `step_fn`, in which NumPy's arrays are as immutable as JAX's."""
        self.counters.check(self.values, self.names)  # Here they are ready, and not yet donated.
        return self.structure.unflatten([_map_numpy(_read_only, each) for each in self.values])

    def names(self) -> list[str]:
        return leaf_names(self.structure.unflatten(self.values))

    def leaves(self) -> list[Leaf]:
        leaves = [describe_leaf(*each) for each in zip(self.names(), self.values, strict=True)]
        for index, dtype in self.initial_dtypes.items():
            leaves[index] = replace(leaves[index], initial_dtype=dtype)
        return leaves

    def deleted_leaf(self) -> str | None:
        for index, value in enumerate(self.values):
            if isinstance(value, jax.Array) and value.is_deleted():
                return self.names()[index]
        return None

    def succeeded_by(self, state: Any, user: str = "step_fn") -> "Snapshot":
        """Checks what that function has returned. This state's arrays may have been donated."""
        values, structure = jax.tree.flatten(state)
        dtypes, counters = self.initial_dtypes, self.counters
        new = Snapshot(self.step + 1, structure, values, initial_dtypes=dtypes, counters=counters)
        if (name := new.deleted_leaf()) is not None:
            raise InvalidRequest(
                f"{user} returned a deleted array as the leaf {name!r}; "
                "return the result of the call that it was donated to"
            )
        if state is None and self.values:
            raise InvalidRequest("step_fn returned None; return the next state")
        if new.structure != self.structure and self.structure in new.structure.children():
            raise InvalidRequest(
                f"step_fn returned a {type(state).__name__} with the state in it; return the next "
                "state alone, and give metrics to client.report"
            )
        if new.structure != self.structure or _types(new.values) != _types(self.values):
            # Found now, and not when the first restarted worker fails to take this state in.
            before, after = self.leaves(), Snapshot.of(state, new.step)._concrete_leaves()
            after[: len(before)] = map(Leaf.following, after, before)
            check_fit(after, f"what {user} returned", before, "the state it was given")
            new = replace(new, initial_dtypes=_initial_dtypes(after))
        if new.structure != self.structure:
            where, how = _first_change(self.structure.unflatten(self.values), state)
            raise InvalidRequest(
                f"{user} has changed a container's type or a static field of the state, at "
                f"{where!r}, which neither a joiner nor a checkpoint would get; keep whatever "
                f"changes in a leaf, and follow an NNX module's eval() with train(). {how}"
            )
        check_untied(state, values, user)
        values[:] = with_own_memory(values, self.values)
        return new

    def check_not_donated(self) -> None:
        if (name := self.deleted_leaf()) is not None:
            raise InvalidRequest(
                f"step_fn has donated or deleted the leaf {name!r} of its state, which must stay "
                "whole until the step counts; call step.commit() after the last sum and before "
                "the update, or take the state out of donate_argnums"
            )

    def replaced(
        self,
        step: int,
        leaves: Sequence[Leaf],
        origin: str,
        read: Callable[[int, range], HostArray],
        read_box: Callable[[int, Box], HostArray] | None = None,
    ) -> "Snapshot":
        """Another state of this structure, on this one's devices, taken in a shard at a time.

        `read` gives some rows of the leaf with an index. It is asked for all data once, in order,
        unless a leaf spans processes: see `from_host`.
        """
        check_fit(leaves, origin, self.leaves(), "this worker's state")
        values = []
        for index, (leaf, like) in enumerate(zip(leaves, self.values, strict=True)):
            if leaf.kind == "python":
                value = python_value(leaf)
            else:
                value = from_host(
                    leaf, partial(read, index), like, read_box and partial(read_box, index)
                )
            # An abstract leaf that has a sharding asks for devices, whatever kind was saved.
            asked = isinstance(like, jax.ShapeDtypeStruct) and like.sharding
            values.append(jax.device_put(value, asked) if asked and leaf.kind != "jax" else value)
        dtypes = _initial_dtypes(leaves)
        return Snapshot(step, self.structure, values, initial_dtypes=dtypes, counters=self.counters)

    def _concrete_leaves(self) -> list[Leaf]:
        leaves = self.leaves()
        for leaf, value in zip(leaves, self.values, strict=True):
            if isinstance(value, jax.ShapeDtypeStruct):
                raise InvalidRequest(
                    f"the leaf {leaf.name!r} is a ShapeDtypeStruct, which has no values to train; "
                    "give an array"
                )
        return leaves


def leaf_names(tree: Any) -> list[str]:
    return [leaf_name(path) for path, _ in jax.tree_util.tree_flatten_with_path(tree)[0]]


def check_fit(theirs: Sequence[Leaf], origin: str, ours: Sequence[Leaf], home: str) -> None:
    their_names, our_names = ({leaf.name for leaf in each} for each in (theirs, ours))
    for their, our in zip_longest(theirs, ours):
        if their and their.name not in our_names:
            problem = f"{origin} has the leaf {their.name!r}, and {home} has not"
        elif our and our.name not in their_names:
            problem = f"{home} has the leaf {our.name!r}, and {origin} has not"
        elif not (their and our) or their.name != our.name:
            problem = (
                f"the leaf {(their or our).name!r} is at different places in {origin} and {home}"
            )
        elif not their.fits(our):
            problem = f"the leaf {our.name!r} is {their} in {origin}, but {our} in {home}"
        else:
            continue
        raise InvalidRequest(
            f"{problem}; the state must have one structure, with the same shapes at every step, "
            "and start with the same dtypes on every worker"
        )


def leaves_to_json(leaves: Sequence[Leaf]) -> list[dict[str, Any]]:
    entries = [asdict(leaf) for leaf in leaves]
    for entry in entries:
        if not entry["initial_dtype"]:
            del entry["initial_dtype"]
    return entries


def leaves_from_json(entries: object) -> list[Leaf]:
    """Raises `ValueError` for anything that `leaves_to_json` could not have written."""
    if not isinstance(entries, list):
        raise ValueError("the leaves are not a list")
    return [_leaf_from_json(index, each) for index, each in enumerate(entries)]


def _leaf_from_json(index: int, entry: object) -> Leaf:
    match entry:
        case {
            "name": str(name),
            "kind": str(kind),
            "dtype": str(dtype),
            "shape": list(shape),
            "detail": str(detail),
            **optional,
        } if all(type(size) is int and size >= 0 for size in shape):
            if isinstance(initial := optional.get("initial_dtype", ""), str):
                leaf = Leaf(name, kind, dtype, tuple(shape), detail, initial)
                if is_possible(leaf):
                    return leaf
    raise ValueError(f"leaf number {index} describes no value that a state can hold")


def _initial_dtypes(leaves: Sequence[Leaf]) -> dict[int, str]:
    return {index: leaf.initial_dtype for index, leaf in enumerate(leaves) if leaf.initial_dtype}


def _first_change(before: Any, after: Any, path: tuple[Any, ...] = ()) -> tuple[str, str]:
    """The outermost container that differs, and how."""

    def one_level(node: Any) -> tuple[list[Any], Any]:
        return jax.tree.flatten_with_path(node, is_leaf=lambda each: each is not node)

    (olds, old), (news, new) = one_level(before), one_level(after)
    for (key, one), (_, other) in zip(olds, news, strict=True) if old == new else ():
        if len({jax.tree.structure(one), jax.tree.structure(other)}) > 1:
            return _first_change(one, other, (*path, *key))
    return leaf_name(path), _first_difference(str(old), str(new))


def _first_difference(before: str, after: str) -> str:
    same = takewhile(lambda pair: pair[0] == pair[1], zip(before, after, strict=False))
    start = max(0, len(list(same)) - 60)
    return f"It was ...{before[start:][:120]}..., and is now ...{after[start:][:120]}..."


def _types(values: Sequence[Any]) -> list[tuple[Any, ...]]:
    return [(type(v), getattr(v, "shape", None), getattr(v, "dtype", None)) for v in values]


def _map_numpy(change: Callable[[HostArray], HostArray], value: Any) -> Any:
    return change(value) if isinstance(value, np.ndarray) else value


def _read_only(array: HostArray) -> HostArray:
    if not array.flags.writeable:
        return array
    view = array.view()
    view.flags.writeable = False
    return view


def _writable(array: HostArray) -> HostArray:
    return array if array.flags.writeable else array.copy()
