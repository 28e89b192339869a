"""The URLs that a study may hold. A refusal never repeats one, since it may hold a secret."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+:]+://")
# A secret key may hold slashes, so a URL parser would miss it.
_PASSWORD = re.compile(r"://[^/]*:.*@")
_TOKEN = re.compile(r"^(s3a?|https?)://[^/]*@|\?", re.IGNORECASE)
_SCHEDULER = re.compile(r"(tcp|tls)://([\w.-]+|\[[\w:.%]+\]):\d{1,5}/?")
_DATABASE = re.compile(r"postgres(ql)?://[^/]*/[^/?].*")


@dataclass(frozen=True)
class Url:
    """Of a folder in object storage."""

    text: str

    def __str__(self) -> str:
        return self.text


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text))


def checked_url(text: str) -> Url:
    scheme, _, rest = text.partition("://")
    if _PASSWORD.search(text) or _TOKEN.search(text):
        raise ValueError(
            "its URL holds credentials or options. Take them out, and set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY "
            "and AWS_ENDPOINT_URL in the environment"
        )
    if ":" in scheme or "::" in rest or not rest.strip("/"):
        raise ValueError("it is not the URL of one folder, such as s3://bucket/slides")
    return Url(f"{scheme.lower()}://{rest.rstrip('/')}")


def checked_scheduler(text: str) -> str:
    if not _SCHEDULER.fullmatch(text):
        raise ValueError("it is not the address of a Dask scheduler, such as tcp://head-node:8786")
    return text


def checked_database(text: str) -> str:
    if _PASSWORD.search(text) or re.search(r"(password|secret|_key)\s*=", unquote(text), re.IGNORECASE):
        raise ValueError("it holds a password. Take that out, and set PGPASSWORD in the environment")
    if not _DATABASE.fullmatch(text):
        raise ValueError("it is not the URL of a database, such as postgresql://user@host:5432/database")
    return text
