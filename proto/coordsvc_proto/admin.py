"""The messages of operators and launchers, as plain values like those in `messages`."""

from dataclasses import dataclass

from coordsvc_proto import checks
from coordsvc_proto.messages import Done
from coordsvc_proto.status import JobStatus


@dataclass(frozen=True, slots=True)
class ListJobsRequest:
    pass


@dataclass(frozen=True)
class _JobRequest:
    job: str

    def __post_init__(self) -> None:
        checks.name(self.job, "the job's name")


@dataclass(frozen=True)
class GetJobRequest(_JobRequest):
    pass


@dataclass(frozen=True)
class DeleteJobRequest(_JobRequest):
    pass


@dataclass(frozen=True)
class ExcludeTaskRequest(_JobRequest):
    task_id: int

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.task_id(self.task_id)


@dataclass(frozen=True)
class AbortJobRequest(_JobRequest):
    reason: str

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.text(self.reason, "the reason", "MAX_ERROR_BYTES")


@dataclass(frozen=True)
class ReportExitRequest(_JobRequest):
    task_id: int
    launch_id: str
    cause: str

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.task_id(self.task_id)
        checks.name(self.launch_id, "launch_id")
        checks.text(self.cause, "the cause", "MAX_ERROR_BYTES")


@dataclass(frozen=True, slots=True)
class JobList:
    jobs: tuple[JobStatus, ...]


@dataclass(frozen=True, slots=True)
class ExitOutcome:
    job_state: str
    task_state: str


@dataclass(frozen=True, slots=True)
class GetTimeoutsRequest:
    pass


@dataclass(frozen=True, slots=True)
class Timeouts:
    heartbeat_timeout: float
    reconnect_grace: float
    relayed: bool = False


Command = (
    ListJobsRequest
    | GetJobRequest
    | ExcludeTaskRequest
    | AbortJobRequest
    | DeleteJobRequest
    | ReportExitRequest
)
Reply = JobList | JobStatus | ExitOutcome | Done

METHODS: dict[type[Command], str] = {
    ListJobsRequest: "ListJobs",
    GetJobRequest: "GetJob",
    ExcludeTaskRequest: "ExcludeTask",
    AbortJobRequest: "AbortJob",
    DeleteJobRequest: "DeleteJob",
    ReportExitRequest: "ReportExit",
}
