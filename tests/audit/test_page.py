"""The audit's page in headless Chromium."""

import shutil

import pytest

from faultlab.audit.audit import Audit
from faultlab.audit.job import AuditedJob
from faultlab.report import audits
from faultlab.scenario import build
from tests.report.test_browser import browser  # noqa: F401

pytestmark = pytest.mark.slow


def test_it_shows_the_answers_and_leads_to_each_timeline(browser, home, tmp_path):  # noqa: F811
    name = "<b>#1 ?"
    shutil.move(home / "job.py", home / f"{name}.py")
    (scenario,) = build({"name": name, "run": [f"{name}.py", "overwrites"], "cwd": str(home)}, here=home)
    audit = Audit(AuditedJob(scenario, out=tmp_path / "runs", seed=0), only=["resume", "stall"])
    audit.on_trial = audits.publish_run
    audit.run(confirm=False)
    audits.publish_audit(audit)

    page, complaints = browser.new_page(), []
    page.on("pageerror", complaints.append)
    page.on("console", complaints.append)
    page.goto((audit.folder / audits.AUDIT_PAGE).as_uri())
    assert page.inner_text("h1") == f"FAILED Audit of {name}"
    assert page.locator(".answers .badge").all_inner_texts() == ["fail", "pass"]
    assert page.inner_text(".bug h2").startswith("[1] error[torn-checkpoint]: ")
    line = int(page.get_attribute(".bug .to-change .marked", "data-number"))
    source = (home / f"{name}.py").read_text().split("\n")
    assert page.text_content(".bug .to-change .marked") == source[line - 1] + "\n"
    assert page.locator(".map a").count() == len(audit.trials)
    for link, verdict in ((".map a.fail", "FAILED"), (".map a.pass", "PASSED"), (".bug a", "FAILED")):
        page.locator(link).first.click()
        assert page.inner_text("h1").upper().startswith(verdict[:4])
        assert page.locator("canvas").count()
        page.go_back()
    page.close()
    assert complaints == []
