"""The kinds of run.

To replay a seed and read both logs: python -m tests.simulation.training.kinds SEED [KIND]
"""

import logging
import sys

from tests.simulation.training import background_runs as background
from tests.simulation.training.groups import GroupRun
from tests.simulation.training.run import BadLinksRun, HealingRun, PreemptionsRun, TrainingRun

KINDS = {
    "mixed": TrainingRun,
    "bad-links": BadLinksRun,
    "preemptions": PreemptionsRun,
    "healing": HealingRun,
    "groups": GroupRun,
    "background-mixed": background.MixedRun,
    "background-bad-links": background.BackgroundBadLinksRun,
    "background-preemptions": background.BackgroundPreemptionsRun,
    "background-healing": background.BackgroundHealingRun,
    "background-stages": background.StagesRun,
    "background-calm": background.CalmRun,
    "background-unfit": background.UnfitRun,
}

if __name__ == "__main__":
    run = KINDS[(*sys.argv[2:], "mixed")[0]](int(sys.argv[1]))
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    found = run.play()
    print(f"{run.num_tasks} tasks (min {run.min_tasks}), {run.steps} steps")
    print(f"faults {dict(run.fired)}, on links {run.network.faults}")
    print(*(f"{each.time:8.2f} {each.message}" for each in run.cluster.history.events), sep="\n")
    print(*(f"{name}: {found[name]}" for name in found), sep="\n")
    sys.exit(bool(found))
