"""Tabs in real federations, through the participant's page."""

import re
import shlex
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
from playwright.sync_api import expect

import disco_py
from disco_py.aggregator.worker import Worker
from disco_py.protocol import messages as m
from disco_py.protocol.frames import Assembler
from disco_py.protocol.layout import Layout, TensorInfo
from disco_py.protocol.scores import Score

from ...federation.sockets import Client, Command, eventually
from .visits import MARKUP, choose, figure, join, press, prompt, prose, small_task

SECRET = "The password of the Zanzibar archive is marmalade"
STORED = """async () => {
    const done = (request) => new Promise((ok) => (request.onsuccess = () => ok(request.result)));
    const store = (await done(indexedDB.open("disco-examples-1"))).transaction("examples");
    return (await done(store.objectStore("examples").getAll())).map((bytes) => [...bytes]);
}"""


def gives_away(content, tokenizer):
    """Whether the secret is in `content`, as text or as token ids in any usual form."""
    ids = tokenizer.encode(SECRET)[4:9]
    forms = [np.array(ids, kind).tobytes() for kind in ("<i2", "<i4", "<i8", "<f4", ">i2", ">i4")]
    forms += [msgpack.packb(ids)[1:], str(ids)[1:-1].replace(" ", "").encode()]
    return any(form in content for form in (b"Zanzibar", "Zanzibar".encode("utf-16-le"), *forms))


def test_two_tabs_and_python_finish_a_masked_run_as_well_as_python_alone(
    page, serve, tokenizer, tmp_path, monkeypatch, accessibility_faults
):
    texts = [prose(part) + f'{{"text": "{SECRET}"}}\n' * 9 for part in range(3)]
    files = [tmp_path / f"{part}.jsonl" for part in range(3)]
    for file, text in zip(files, texts, strict=True):
        file.write_text(text)
    task, pool = small_task(rounds=6, needed=3), ThreadPoolExecutor(3)
    with monkeypatch.context() as patch:
        patch.setattr(Worker, "publish", lambda *arguments: None)
        server = serve(task, out=tmp_path / "python")
        list(pool.map(lambda file: disco_py.join(server.invite(), file), files))
        reference = server.wait().metrics

    uploads, requests, feed = [], [], Assembler.feed

    def record(self, frame):
        uploads.extend([frame] * ("Hello" in self.kinds))
        return feed(self, frame)

    monkeypatch.setattr(Assembler, "feed", record)
    page.context.on("request", lambda request: requests.append(request))
    server, other = serve(task, out=tmp_path / "mixed"), page.context.new_page()
    join(page, server.invite(), texts[0], "Zanzibar.jsonl")
    join(other, server.invite(), texts[1])
    expect(page.get_by_text("2 connected, at least 3 needed")).to_be_visible()
    assert not any(gives_away(bytes(stored), tokenizer) for stored in page.evaluate(STORED))
    assert prompt(page, SECRET)
    disco_py.join(server.invite(), files[2], retry_for=60)
    mixed = (run := server.wait(timeout=90)).metrics
    assert [line.participants for line in mixed] == [3] * 6
    assert [line.tokens for line in mixed] == [line.tokens for line in reference]
    assert mixed[-1].held_out_loss < mixed[0].held_out_loss - 0.3
    assert mixed[-1].held_out_loss == pytest.approx(reference[-1].held_out_loss, rel=0.02)
    assert mixed[-1].train_loss == pytest.approx(reference[-1].train_loss, rel=0.02)

    assert sum(b"Reveal" in frame[:20] for frame in uploads) == 3 * 3 * 6
    assert not gives_away(b"".join(uploads), tokenizer)
    assert gives_away(np.array(tokenizer.encode(SECRET), "i4").tobytes(), tokenizer)
    assert any(request.url.endswith("tab/model.json") for request in requests)  # the worker's too
    for request in requests:
        assert (
            request.url.startswith((server.url, f"blob:{server.url}")) and request.method == "GET"
        )
        assert not gives_away(f"{request.url} {request.headers}".encode(), tokenizer)

    expect(figure(page, "Your held-out loss")).to_have_text(re.compile(r"7\.\d+ → 6\.\d+"))
    with page.expect_download() as download:
        press(page, "Download the model")
    with zipfile.ZipFile(download.value.path()) as archive:
        weights = archive.read("a-model/model.safetensors")
    assert weights == (run.model / "model.safetensors").read_bytes()
    assert page.evaluate(STORED) == accessibility_faults(page) == []

    page.reload()  # as anyone who opens the invitation now
    page.get_by_role("link", name="Open the prompting page").click()
    press(page, "Generate")
    expect(page.get_by_role("status")).to_contain_text(re.compile("Reached|ended"))
    page.goto(page.url.partition("#")[0])
    expect(page.get_by_role("alert")).to_contain_text("This model is private")


class Idler:
    def train(self, weights, round, go_on):
        return weights.copy(), Score(7.0, 1)

    def judge(self, weights):
        return Score(), 1.0


def test_a_tab_that_is_closed_in_the_middle_of_a_round_costs_no_round(page, serve):
    server, tab = serve(small_task(rounds=2, needed=3)), page.context.new_page()
    join(tab, server.invite(), prose(0))
    expect(tab.get_by_text("1 connected")).to_be_visible()
    shared, closed = threading.Event(), threading.Event()

    def hold(message):
        """All four start the round. Once masks are agreed, the others wait for the tab to close."""
        if isinstance(message, m.Train) and message.round == 1:
            eventually(lambda: len(server.hosts["a"].coordinator.admitted) == 4)
        if isinstance(message, m.Collect) and not closed.is_set():
            assert message.parties == 4
            shared.set()
            closed.wait(60)

    clients = [Client(server.invite(), Idler(), hold) for _ in range(3)]
    assert shared.wait(60)
    tab.close()
    closed.set()
    assert [client.ended() for client in clients] == [None] * 3
    assert [line.participants for line in server.hosts["a"].folder.metrics] == [3, 3]
    assert [type(heard) for heard in clients[0].heard].count(m.Train) == 2


def test_pause_reload_an_outage_and_leaving_all_recover(page, serve, accessibility_faults):
    task = small_task(rounds=100_000, needed=1, title=MARKUP, description=MARKUP)
    server = serve(
        task.model_copy(update={"training": task.training.model_copy(update={"warmup": 0})})
    )

    def host():
        return server.hosts["a"]

    def goes_on(rounds=2):
        target = len(host().folder.metrics) + rounds
        eventually(lambda: len(host().folder.metrics) >= target)

    def seat():
        return page.evaluate("JSON.parse(Object.values(sessionStorage)[0] ?? 'null')")

    join(page, server.invite(), f"{MARKUP}\n" * 3000, "<b>.txt")
    goes_on(12)
    assert "<b>Co</b>" in prompt(page, "<img src=x")
    assert page.locator("b, img").count() == 0
    (identity,) = host().coordinator.members

    before = len(host().folder.metrics)
    page.evaluate("for (const end = Date.now() + 2000; Date.now() < end; );")
    assert len(host().folder.metrics) > before  # the worker needs nothing of the page

    press(page, "Pause")
    eventually(lambda: not host().coordinator.members)
    assert accessibility_faults(page) == []
    place = seat()["place"]
    page.reload()
    expect(page.get_by_text("Paused")).to_be_visible()
    assert seat()["place"] == place != {"epoch": 0, "buffer": 0, "row": 0}
    press(page, "Resume")
    goes_on()
    page.reload()
    goes_on()
    assert list(host().coordinator.members) == [identity]

    server.close()
    expect(page.get_by_text("not answering")).to_be_visible()
    server = serve(host().task, port=None)
    goes_on()
    assert list(host().coordinator.members) == [identity]

    press(page, "Leave")
    expect(page.get_by_role("button", name="Join")).to_be_disabled()
    eventually(lambda: not host().coordinator.members)
    assert (seat(), page.evaluate(STORED)) == (None, [])


def test_before_joining_it_shows_the_costs_and_the_masks_and_asks_for_consent(
    page, serve, tmp_path, accessibility_faults
):
    privacy = {"secure_aggregation": False}
    server = serve(small_task(2, 3, title=MARKUP, description=MARKUP, privacy=privacy))
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(invitation := disco_py.issue_invitation(tmp_path, "clinic"))
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    choose(page, "PAR1", "a.parquet")
    expect(page.get_by_role("alert")).to_contain_text(
        "cannot read Parquet or Arrow. Use the command"
    )
    choose(page, f"Frage;<b>Antwort\nWo?;{MARKUP}\n", "a.csv")
    expect(page.get_by_role("alert")).to_contain_text('a.csv, line 2: the columns are "Frage"')
    page.get_by_label("Column for the input").select_option("Frage")
    page.get_by_label("Column for the output").select_option("<b>Antwort")
    expect(page.locator("ol li span")).to_have_text("Wo?")
    expect(page.locator("ol li mark")).to_contain_text(MARKUP[:20])
    expect(figure(page, "Memory")).to_have_text(re.compile(r"about 1\d0 MB"), timeout=90_000)
    expect(figure(page, "Download")).to_have_text(re.compile(r"up to \d+ kB"))
    assert page.locator("b, img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    assert accessibility_faults(page) == []

    press(page, "Join")
    expect(page.get_by_label("I agree")).to_be_focused()
    page.get_by_label("I agree").check()
    page.get_by_text("Settings").click()
    page.get_by_label("Fewest participants").fill("5")
    press(page, "Join")
    expect(page.get_by_text("1 connected")).to_be_visible()
    assert [member.floor for member in server.hosts["a"].coordinator.members.values()] == [5]
    disco_py.revoke_invitation(tmp_path, "clinic")
    expect(page.get_by_role("alert")).to_contain_text("revoked")
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("not valid here")
    assert page.url == invitation


@pytest.mark.parametrize("reason", ["differential privacy", "too large", "templates", "dropout"])
def test_a_task_that_a_tab_cannot_honour_is_declined_with_the_command_to_use(
    reason, page, serve, pretrained, monkeypatch, accessibility_faults
):
    lora = {"pretrained": pretrained("gpt2"), "lora": {}, "context_length": 32}
    sections = {
        "differential privacy": {"model": lora, "privacy": {"dp": {"epsilon": 8}}},
        "templates": {"data": {"templates": {"text": "{{ a | upper }}"}}},
        "dropout": {"model": {"preset": "gpt-nano", "dropout": 0.1}},
    }.get(reason, {})
    layout = Layout(tensors=[TensorInfo(name="w", shape=[3000, 1000 if not sections else 1])])
    monkeypatch.setattr(Worker, "describe", lambda *arguments: layout)
    server = serve(small_task(2, 3, **sections))
    page.add_init_script("Object.defineProperty(navigator, 'deviceMemory', {value: 0.25})")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(server.invite())
    expect(page.get_by_role("alert")).to_contain_text(reason)
    expect(page.locator("input[type=file]")).to_be_hidden()
    press(page, "Copy")
    expect(page.get_by_text("Copied")).to_be_visible()
    command = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert command == ["disco", "join", server.invite(), "--data", "YOUR_FILES"]
    assert reason != "too large" or accessibility_faults(page) == []


def test_a_tab_joins_the_demo_from_its_dashboard(page, tmp_path):
    small = ["model.preset=gpt-nano", "model.context_length=16", "training.steps_per_round=2"]
    options = [f"--set={setting}" for setting in small]
    demo = Command(tmp_path / "log", "demo", "--keep-training", "--out", tmp_path, *options)
    try:
        demo.says("Join in a new tab")
        page.goto(url := (tmp_path / "demo/operator").read_text().strip())
        with page.context.expect_page() as opened:
            page.get_by_role("link", name="Join in a new tab").click()
        choose(opened.value, prose(0))
        press(opened.value, "Join")
        expect(figure(page, "Last round")).to_contain_text("4 took part", timeout=90_000)
        assert url.rpartition("=")[2] not in demo.text
    finally:
        demo.terminate()
        demo.ended()
