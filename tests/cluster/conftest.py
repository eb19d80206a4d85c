import pytest

from tests.cluster.hosts import Network
from tests.cluster.trial import Trial
from tests.project import Project


@pytest.fixture
def network(project):
    with Network(project.folder) as made:
        yield made


@pytest.fixture
def trial(project):
    return Trial(project)


@pytest.fixture(scope="session")
def expected(tmp_path_factory):
    return Trial(Project(tmp_path_factory.mktemp("plan"))).undisturbed(tmp_path_factory.mktemp("undisturbed"))
