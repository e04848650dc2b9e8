import shutil

import pytest

from tests.puppet import puppet_server
from tests.server.page.browser import Tab, open_browser
from tests.server.page.user import WAYS, User


@pytest.fixture(scope="package")
def shared_tab(tmp_path_factory):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with open_browser(chromium, tmp_path_factory.mktemp("profile")) as browser:
        yield Tab(browser)


@pytest.fixture(scope="package")
def shared_server(byte_model):
    with puppet_server(byte_model) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.reset()
    return shared_server


@pytest.fixture
def tab(shared_tab, server):
    """Each test starts with empty storage, and fails if the page throws."""
    yield shared_tab
    thrown = shared_tab.take_exceptions()
    shared_tab.call("Page.navigate", url=f"{server.url}/health")
    kinds = "indexeddb,local_storage"
    shared_tab.call("Storage.clearDataForOrigin", origin=server.url, storageTypes=kinds)
    assert not thrown


def arrive(tab, server, way):
    user = User(tab, way)
    tab.open(server.url)
    user.wait_for_text("#server-state", "Ready")
    return user


@pytest.fixture(params=WAYS)
def anyone(request, tab, server):
    """A test with this fixture runs by mouse, at a phone's width, and by keyboard."""
    user = arrive(tab, server, request.param)
    yield user
    too_wide = "[document.body, scroller].some(e => e.scrollWidth > e.clientWidth)"
    assert not tab.value(too_wide)


@pytest.fixture
def user(tab, server):
    return arrive(tab, server, "mouse")
