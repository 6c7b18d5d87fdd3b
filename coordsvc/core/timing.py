"""The coordinator's settings, in seconds."""

from dataclasses import dataclass

REMINDER_INTERVAL = 30.0


@dataclass(frozen=True, slots=True)
class Timing:
    reconnect_grace: float = 1.0
    join_timeout: float = 30.0
    recovery_grace: float = 30.0
    job_ttl: float = 86400.0
