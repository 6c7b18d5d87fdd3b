import pytest

from coordsvc.chaos.record.history import Fault
from tests.scenarios.story import Story

HOSTILE = "</script><img src=x onerror=alert(1)>\x1b[2J\n"


@pytest.fixture
def told():
    """A history whose figures are known: steps of 1 s, and one kill.

    Task 1 dies at 3.5 s, in step 3, and is lost at 4.5 s. Task 0 runs that step again until 5.5 s.
    Task 1 connects at 6 s, and is in the round that begins at 6.5 s. The last begins at 9.5 s.
    """
    story = Story()
    a, b = story.running(2)

    def run_step(step, *actors):
        story.wait(1)
        for actor in actors:
            actor.barrier(HOSTILE, payload=b"\xff")
        story.next_round(*actors, step=step + 1)

    for step in range(3):
        run_step(step, a, b)
    story.wait(0.5)
    story.history.faults.append(Fault("kill", (1,), 3.5, 4.0, fired=True, detail="SIGKILL"))
    b.kill()
    story.wait(0.5)
    a.barrier(HOSTILE)
    story.wait(0.5)
    story.next_round(a, step=3)
    run_step(3, a)
    story.wait(0.5)
    b = story.connect(1)
    b.begin_loop()
    story.wait(0.5)
    story.next_round(a, step=5)
    for step in range(5, 8):
        run_step(step, a, b)
    history = story.history
    history.title, history.num_tasks, history.job_state = "a story", 2, "running"
    history.calm_since, history.stopped_at = 4.0, 9.5
    story.close()
    return history
