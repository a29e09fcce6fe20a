"""Naming a URL without its secrets."""

import re
from urllib.parse import urlsplit

# Some cameras take their password in the path: rtsp://host/user=admin&password=1234&channel=1
SECRET_IN_PATH = re.compile(r"(password|passwd|pass|pwd|token|secret|key|auth)=[^&;/]*", re.IGNORECASE)


def is_url(text: str) -> bool:
    return re.match(r"[A-Za-z][\w+]+://", text) is not None


def without_secrets(url: str) -> str:
    """Scheme, host, port and path. Whatever might be a piece of a badly quoted password is shown as `...`."""
    scheme = url.partition("://")[0]
    try:
        parts = urlsplit(url)
    except ValueError:
        return f"{scheme}://..."
    host = parts.netloc.rpartition("@")[2]
    path = SECRET_IN_PATH.sub(r"\1=...", parts.path)
    if ":" in parts.netloc:  # an unquoted / ? or # in a password ends the host early, and an @ comes later
        if "@" in path:
            return f"{scheme}://...@{path.rpartition('@')[2]}"
        looks_whole = path and re.fullmatch(r"([^:]*|\[.*\])(:\d+)?", host)
        if "@" in parts.query + parts.fragment and not looks_whole:
            return f"{scheme}://..."
    return f"{scheme}://{host}{path}"
