from dataclasses import astuple

import pytest

import coordsvc_client
from coordsvc_client._host.schedulers import Identity, identify
from coordsvc_proto.net.environment import Environment

SLURM = {"SLURM_JOB_ID": "77", "SLURM_STEP_ID": "0", "SLURM_PROCID": "2", "SLURM_NTASKS": "4"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "exp", "RANK": " 3", "WORLD_SIZE": "8\r"}
MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}
KUBERNETES = {"HOSTNAME": "my-run-5", "JOB_COMPLETION_INDEX": "5"}
OURS = {"COORDSVC_JOB": " ours ", "COORDSVC_TASK_ID": "0", "COORDSVC_NUM_TASKS": "06"}


@pytest.mark.parametrize(
    ("variables", "found"),
    [
        (SLURM, ("slurm-77.0", 2, 4)),
        (SLURM | {"SLURM_RESTART_COUNT": "1"}, ("slurm-77.0-r1", 2, 4)),
        (TORCHRUN, ("exp", 3, 8)),
        (MPI | {"PMIX_NAMESPACE": "prterun-a-9@1"}, ("mpi-prterun-a-9@1", 1, 2)),
        (MPI | {"OMPI_MCA_ess_base_jobid": "123"}, ("mpi-123", 1, 2)),
        (KUBERNETES | {"COORDSVC_NUM_TASKS": "8"}, ("my-run", 5, 8)),
        (SLURM | TORCHRUN, ("exp", 3, 8)),
        (SLURM | TORCHRUN | {"TORCHELASTIC_RUN_ID": "none"}, ("slurm-77.0", 3, 8)),
        (SLURM | OURS, ("ours", 0, 6)),
        (SLURM | {"COORDSVC_JOB": "", "RANK": " "}, ("slurm-77.0", 2, 4)),
    ],
)
def test_job_task_and_size_are_found(variables, found):
    assert astuple(identify(Identity(), Environment(variables), observer=False))[:3] == found


def test_arguments_win_even_over_broken_variables():
    given = Identity("mine", 0, 2, 1, 3)
    broken = Environment(OURS | {"COORDSVC_TASK_ID": "x", "COORDSVC_MAX_TASKS": "-1"} | TORCHRUN)
    assert identify(given, broken, observer=False) == given


def test_the_group_size_comes_from_the_argument_or_the_variable():
    environment = Environment(OURS | {"COORDSVC_GROUP_SIZE": "3"})
    assert identify(Identity(), environment, observer=False).group_size == 3
    assert identify(Identity(group_size=2), environment, observer=False).group_size == 2


def test_an_observer_takes_only_the_job():
    environment = Environment(OURS | {"COORDSVC_GROUP_SIZE": "3"})
    assert identify(Identity(), environment, observer=True) == Identity("ours")


@pytest.mark.parametrize(
    ("variables", "arguments", "complaint"),
    [
        ({}, {}, "the job's name .*COORDSVC_JOB.* and the task id .*COORDSVC_TASK_ID"),
        ({"RANK": "0"}, {"job": "job"}, "torchrun's RANK .*WORLD_SIZE"),
        ({"WORLD_SIZE": "2"}, {"job": "job"}, "RANK to go with WORLD_SIZE"),
        ({"SLURM_JOB_ID": "77"}, {}, "srun, which sets SLURM_PROCID to go with SLURM_JOB_ID"),
        ({"TORCHELASTIC_RUN_ID": "exp"}, {}, "torchrun, which sets RANK"),
        ({"RANK": "0"} | SLURM, {}, "WORLD_SIZE"),
        (KUBERNETES, {}, "JOB_COMPLETION_INDEX .*COORDSVC_NUM_TASKS"),
        (TORCHRUN | {"TORCHELASTIC_RUN_ID": "none"}, {}, "--rdzv-id"),
        (TORCHRUN | {"RANK": "three"}, {}, "RANK is 'three'"),
        (OURS | {"COORDSVC_ADDRESS": "a b"}, {}, "COORDSVC_ADDRESS 'a b'"),
        (OURS, {"observer": True, "task_id": 0}, "an observer has no task id"),
        (OURS, {"task_id": "0"}, "task_id must be an integer"),
        (OURS, {"task_id": -1}, "from 0 up"),
        (OURS, {"group_size": 0}, "group_size is 0; give 1 or more"),
        (OURS, {"group_size": 2.0}, "group_size must be an integer"),
        (OURS | {"COORDSVC_GROUP_SIZE": "two"}, {}, "COORDSVC_GROUP_SIZE is 'two'"),
        (OURS, {"job": 5}, "must be a str"),
        (OURS, {"preemption_signal": "SIGNOPE"}, "is no signal"),
        (OURS, {"preemption_signal": 9}, "SIGKILL cannot be handled"),
        (OURS, {"token": "a\nb"}, "printable ASCII"),
        (OURS, {"tls": True}, "must be a coordsvc_client.TLS"),
    ],
)
def test_connect_names_what_is_missing_or_wrong(monkeypatch, variables, arguments, complaint):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(coordsvc_client.InvalidRequest, match=complaint):
        coordsvc_client.connect(**arguments)
