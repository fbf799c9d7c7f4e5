import shutil
from contextlib import nullcontext

import pytest
from playwright.sync_api import sync_playwright

from objdisc.progress import ignore_progress
from objdisc.report.builder import get_report_path, write_report
from objdisc.run_store.directory import RunDirectory
from support.golden import extract_golden


class RecordingReporter:
    def __init__(self):
        self.task_names = []

    def track_task(self, name):
        self.task_names.append(name)
        return nullcontext(ignore_progress)


@pytest.fixture
def reporter():
    """A progress reporter that records the names of its tasks."""
    return RecordingReporter()


@pytest.fixture(scope="session")
def report_path(golden_images, tmp_path_factory):
    """The golden run's page, as this release renders it. Tests must not modify it.

    Cluster 2 is rejected, 5 is merged into 4, "=nut", and 8 was split from 0.
    """
    run_path = extract_golden("run-2", tmp_path_factory.mktemp("report") / "run")
    write_report(RunDirectory(run_path), RecordingReporter())
    return get_report_path(run_path)


@pytest.fixture(scope="module")  # Playwright runs an event loop in this thread, which other tests must not inherit
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """A browser page that fails the test on a script error, a dialog, or a request for anything but a file."""
    page = browser.new_page(offline=True)
    violations = []
    page.on("pageerror", lambda error: violations.append(error))
    page.on("dialog", lambda dialog: (violations.append(dialog), dialog.dismiss()))
    page.on("request", lambda request: request.url.startswith(("file:", "blob:")) or violations.append(request))
    yield page
    page.close()
    assert not violations
