"""What `inner_fn` is given."""

import jax

from coordsvc_client.jax._arrays.keys import step_key
from coordsvc_client.jax._diloco.windows import RunInner


class InnerStep:
    """One step that a member takes alone, under `train_diloco` or `train_diloco_sync`."""

    def __init__(
        self,
        move: RunInner,
        members: tuple[int, ...],
        task_id: int,
        replaying: bool,
        root_key: jax.Array,
    ) -> None:
        self._move, self._members, self._task_id = move, members, task_id
        self._replaying, self._root_key = replaying, root_key

    @property
    def index(self) -> int:
        """The nominal step, for schedules. A member that is behind the others skips some."""
        return self._move.index

    @property
    def batch_index(self) -> int:
        """Numbers the data. No number enters the model twice, and after a fault some never do."""
        return self._move.batch

    @property
    def members(self) -> tuple[int, ...]:
        """The task ids of those that train now. They may change inside a window."""
        return self._members

    @property
    def rank(self) -> int:
        return self._members.index(self._task_id)

    @property
    def world_size(self) -> int:
        return len(self._members)

    @property
    def replaying(self) -> bool:
        """A joiner makes this call only to compile, and throws its result away."""
        return self._replaying

    def key(self) -> jax.Array:
        """A PRNG key that depends only on the seed and `batch_index`."""
        return step_key(self._root_key, self.batch_index)

    def __repr__(self) -> str:
        return f"<inner step {self.index}, batch {self.batch_index}>"
