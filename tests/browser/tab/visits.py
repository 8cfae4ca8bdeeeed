"""What a person does on the participant's page."""

import json

from playwright.sync_api import expect

from disco_py.task.bpe import demo_documents

from .twins import task_with

MARKUP = "<img src=x onerror=alert(1)> & <b>Co</b>"


def small_task(rounds, needed, **sections):
    training = {"batch_size": 4, "steps_per_round": 3, "eval_batches": 2, "precision": "float32"}
    federation = {"rounds": rounds, "min_participants": needed}
    return task_with(**{"training": training, "federation": federation} | sections)


def prose(part):
    return "".join(json.dumps({"text": text}) + "\n" for text in demo_documents()[part:45:3])


def choose(page, content, name="notes.jsonl"):
    file = {"name": name, "mimeType": "text/plain", "buffer": content.encode()}
    page.locator("input[type=file]").set_input_files(file)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click(timeout=90_000)


def join(page, invitation, content, name="notes.jsonl"):
    page.goto(invitation)
    choose(page, content, name)
    if (consent := page.get_by_label("I agree")).is_visible():
        consent.check()
    press(page, "Join")


def figure(page, term):
    return page.locator("dl > div", has=page.get_by_text(term, exact=True)).locator("dd")


def prompt(page, text):
    page.get_by_label("Prompt the current model").fill(text)
    press(page, "Generate")
    expect(output := page.locator("[data-part=output]")).not_to_be_empty()
    expect(page.get_by_role("button", name="Generate")).to_be_visible()
    return output.text_content()
