"""An invitation: the aggregator's address, with a task and a token in the URL's fragment."""

import ipaddress
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import parse_qs, urlencode, urlsplit

from disco_py.errors import DiscoError


@dataclass(frozen=True)
class Invitation:
    base: str
    """Ends in a slash."""
    task: str
    token: str = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        # No message repeats the URL: it holds the token, and messages end up in logs.
        try:
            parts = urlsplit(url.strip())
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or not url.isascii():
            raise DiscoError(
                "That is not an invitation. One looks like 'https://host/#task=NAME&token=...', "
                "and `disco serve` writes it to DIR/<task>/invite."
            )
        fields = parse_qs(parts.fragment)
        task, token = (fields.get(name, [""])[0] for name in ("task", "token"))
        if not (task and token) or not (task + token).replace("-", "").replace("_", "").isalnum():
            raise DiscoError(
                "The invitation lacks its task or its token. Copy all of it, and put it in quotes: "
                "a shell cuts it off at the &."
            )
        return cls(f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}/", task, token)

    @property
    def fragment(self) -> str:
        return "#" + urlencode({"task": self.task, "token": self.token})

    @property
    def url(self) -> str:
        return self.base + self.fragment


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
