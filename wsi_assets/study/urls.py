"""The URL of a folder in object storage."""

import re
from dataclasses import dataclass

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+:]+://")
# A secret key may hold slashes, so a URL parser would miss it.
_CREDENTIALS = re.compile(r"://[^/]*:.*@|^s3a?://[^/]*@|\?", re.IGNORECASE)


@dataclass(frozen=True)
class Url:
    text: str

    def __str__(self) -> str:
        return self.text


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text))


def checked_url(text: str) -> Url:
    """A refusal never repeats the URL, which may hold a secret."""
    scheme, _, rest = text.partition("://")
    if _CREDENTIALS.search(text):
        raise ValueError(
            "its URL holds credentials or options. Take them out, and set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY "
            "and AWS_ENDPOINT_URL in the environment"
        )
    if ":" in scheme or "::" in rest or not rest.strip("/"):
        raise ValueError("it is not the URL of one folder, such as s3://bucket/slides")
    return Url(f"{scheme.lower()}://{rest.rstrip('/')}")
