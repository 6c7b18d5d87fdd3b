"""The coordinator's log as one JSON object a line."""

import json
import logging
from datetime import UTC, datetime

from coordsvc.core import LogLine


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": "server",
            "message": record.getMessage(),
        }
        if isinstance(line := getattr(record, "line", None), LogLine):
            entry |= {"event": line.event, "message": line.text, "job": line.job}
            if line.task_id is not None:
                entry["task"] = line.task_id
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)  # Printable ASCII alone, so that no text can act on a terminal.


def log_json_to_stderr() -> None:
    """On the root logger, or a library's warning would be a line that is not JSON."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.getLogger().addHandler(handler)
    logging.getLogger("coordsvc").setLevel(logging.INFO)
    logging.captureWarnings(True)
