import pytest

from coordsvc.chaos.checkers import violations
from tests.scenarios.story import Story


@pytest.fixture
def story():
    story = Story()
    yield story
    found = violations(story.history)
    story.close()
    # A story may stop in the middle, so only safety is checked.
    assert set(found) - {"progress", *story.exempt_from} == set(), found
