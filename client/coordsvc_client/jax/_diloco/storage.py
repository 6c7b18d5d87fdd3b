"""Checkpoints under `train_diloco`, where `initial` gives nothing but the parameters."""

from typing import Any

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._checkpoint.store.storage import Storage
from coordsvc_client.jax._diloco.model import Model
from coordsvc_client.jax._diloco.parking import Outline


class DilocoStorage(Storage):
    def __init__(self, *arguments: Any, model: Model, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._model = model

    def load(self, step: int, like: Snapshot) -> Snapshot:
        try:
            return super().load(step, Outline.around(like))
        except InvalidRequest as error:
            raise InvalidRequest(
                f"{error}. train_diloco resumes only its own checkpoints, of the same model, with "
                "the same fragments and outer_optimizer. Use a new directory; if the model is the "
                "same, export this checkpoint and give that as initial=, to keep its parameters"
            ) from None

    def load_initial(self, like: Snapshot) -> Snapshot:
        """They may have been saved alone, or as the "params" of a larger state."""
        params = self._model.params(like)
        try:
            found = super().load_initial(Snapshot.of({"params": params}, like.step))
        except InvalidRequest as as_part:
            try:
                found = super().load_initial(Snapshot.of(params, like.step))
            except InvalidRequest as alone:
                raise InvalidRequest(f"{as_part}. Nor does it hold params alone: {alone}") from None
        return self._model.state_from(like, found)
