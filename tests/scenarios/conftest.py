import pytest

from coordsvc.chaos.check.checkers import violations
from tests.scenarios.story import Story


@pytest.fixture
def story():
    story = Story()
    yield story
    found = violations(story.history)
    story.close()
    assert set(found) <= story.exempt_from, found
