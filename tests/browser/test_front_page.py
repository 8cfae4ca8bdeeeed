"""The aggregator's front page, on a real server."""

import re
import shlex

import pytest
from playwright.sync_api import expect

import disco_py
from disco_py.task.bpe import demo_documents

MARKUP = "<img src=x> & <b>Co</b>"


def task(id, **fields):
    return disco_py.Task.model_validate(
        {
            "id": id,
            "tokenizer": "builtin:demo",
            "model": {"preset": "gpt-nano", "context_length": 32},
            "training": {"steps_per_round": 2},
            "federation": {"rounds": 2, "min_participants": 1},
            **fields,
        }
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tasks = [task("notes", title=MARKUP, description=MARKUP), task("other")]
    with disco_py.serve(tasks, out=tmp_path_factory.mktemp("runs"), port=0) as server:
        yield server


def test_an_invitation_leads_from_the_join_command_to_prompting(
    page, server, disco, tmp_path, accessibility_faults
):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(server.invite("notes"))
    expect(page.get_by_role("heading", level=2)).to_have_text([MARKUP])
    expect(page.get_by_text("Waiting for participants: 0 of 1")).to_be_visible()
    assert page.locator("b, img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    assert accessibility_faults(page) == []

    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button")).to_have_text("Copied")
    command = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert command == ["disco", "join", server.invite("notes"), "--data", "YOUR_FILES"]
    (tmp_path / "notes.txt").write_text("\n".join(demo_documents()[:10]), encoding="utf-8")
    disco(*command[1:-1], tmp_path / "notes.txt", "--allow-unmasked")
    expect(page.get_by_text("Finished after 2 rounds")).to_be_visible()
    expect(page.get_by_text(re.compile(r"Round 2 · training loss \d\.\d+"))).to_be_visible()
    assert accessibility_faults(page) == []

    page.get_by_role("link", name="Prompt the model").click()
    page.get_by_role("button", name="Generate").click()
    expect(page.get_by_role("status")).to_contain_text(re.compile("Reached|ended"))
    assert page.evaluate("crossOriginIsolated")
    page.goto(page.url.partition("#")[0])
    expect(page.get_by_role("alert")).to_contain_text("This model is private")


def test_the_operator_sees_every_task_and_no_command_holds_that_token(page, server):
    page.goto(server.operator_url)
    expect(page.get_by_role("heading", level=2)).to_have_text([MARKUP, "other"])
    expect(page.locator("code").last).to_contain_text(server.invite("other"))
    assert server.operator_url.rpartition("=")[2] not in page.content()


@pytest.mark.parametrize("fragment", ["", "#token=wrong", "#token=%E2%9C%93%0A"])
def test_without_a_valid_token_it_asks_for_the_invitation(fragment, page, server):
    page.goto(server.url + fragment)
    expect(page.get_by_role("status")).to_contain_text("Open the whole invitation link")
    assert page.locator("h2").count() == 0
    page.goto(server.invite("other"))  # as when the link is pasted into the same tab
    expect(page.get_by_role("heading", level=2)).to_have_text(["other"])


def test_it_says_when_the_aggregator_is_gone_and_recovers(page, server):
    page.goto(server.invite("other"))
    expect(page.locator("code")).to_be_visible()
    page.context.set_offline(True)
    expect(page.get_by_text("not answering")).to_be_visible()
    page.context.set_offline(False)
    expect(page.get_by_text("not answering")).to_be_hidden()
