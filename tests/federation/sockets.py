"""Real sockets and processes, with the tiny model and no torch."""

import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import psutil

from disco_py.errors import DiscoError
from disco_py.participant.party import Party
from disco_py.participant.remote import Remote
from disco_py.protocol import messages as m
from disco_py.task.schema import Task

from .world import Puller


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
    return result


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def token_of(url):
    return url.strip().rpartition("=")[2]


def get(url, token=None):
    """The status, headers and body."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        response = opener.open(urllib.request.Request(url, headers=headers), timeout=30)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.headers, response.read()


@contextmanager
def greeted(invite, identity="", **options):
    remote = Remote(invite, **options)
    with remote.connect() as channel:
        task, token = remote.invitation.task, remote.invitation.token
        channel.send(m.Hello(task=task, token=token, identity=identity, floor=1))
        yield channel, channel.receive(30)[0]


class Client(threading.Thread):
    """One connection of a party. It ends at `Done`, on an error, or when `stop` holds."""

    def __init__(self, invite, learner=None, stop=lambda message: False, **options):
        super().__init__(daemon=True)
        self.invite, self.learner, self.options = invite, learner or Puller(), options
        self.stop, self.heard, self.error = stop, [], None
        self.start()

    def run(self):
        try:
            with greeted(self.invite, self.name, **self.options) as (channel, welcome):
                self.channel, task = channel, Task.model_validate(welcome.task)
                self.party = Party(task, welcome.layout, welcome.seed, self.learner, 1)
                channel.assembler.max_payload = self.party.codec.max_payload
                channel.send(self.party.ready())
                while not isinstance((received := channel.receive(60))[0], m.Done):
                    self.heard.append(received[0])
                    if self.stop(received[0]):
                        return
                    if answer := self.party.handle(*received):
                        channel.send(*answer)
        except DiscoError as error:
            self.error = str(error)

    def ended(self):
        """Its error, if it had one."""
        self.join(60)
        assert not self.is_alive()
        return self.error


class Command(subprocess.Popen):
    """`disco` in the background, with both its outputs in one log."""

    def __init__(self, log, *arguments, **options):
        self.log = log
        with log.open("wb") as file:
            command = [sys.executable, "-m", "disco_py", *map(str, arguments)]
            super().__init__(command, stdout=file, stderr=file, **options)

    @property
    def text(self):
        return self.log.read_text()

    def says(self, words):
        eventually(lambda: words in self.text or self.poll() is not None, 120)
        assert words in self.text, self.text
        return self

    def ended(self):
        code = self.wait(120)
        assert "Traceback" not in self.text, self.text
        return code
