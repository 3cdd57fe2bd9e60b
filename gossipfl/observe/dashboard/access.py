"""Access control: loopback clients, or else the bearer token. Cross-site requests are always refused."""

from __future__ import annotations

import contextlib
import hmac
import ipaddress
import re
import secrets
from pathlib import Path

from aiohttp import web

from gossipfl.errors import UsageError
from gossipfl.store.files import decode_text, write_atomically

TOKEN_FILE = "dashboard-token"
MIN_TOKEN_CHARS, MAX_TOKEN_CHARS = 16, 512


def read_token(path: Path) -> str:
    """No message repeats the file's text."""
    try:
        with path.open("rb") as file:
            token = decode_text(file.read(4 * MAX_TOKEN_CHARS), path).strip()
    except OSError as error:
        raise UsageError(f"Cannot read the dashboard's token file {path}: {error.strerror}.") from None
    if not re.fullmatch(f"[!-~]{{{MIN_TOKEN_CHARS},{MAX_TOKEN_CHARS}}}", token):
        raise UsageError(
            f"{path} must hold one token of {MIN_TOKEN_CHARS} to {MAX_TOKEN_CHARS} ASCII characters, with no "
            "spaces. `openssl rand -hex 16` makes one."
        )
    if token.lower().startswith(("gfl1-", "gfld1-")):
        raise UsageError(
            f"{path} holds a fleet key. A token travels unencrypted, so it must be another secret."
        )
    return token


def read_or_make_token(path: Path) -> str:
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                write_atomically(path, f"{secrets.token_hex(16)}\n".encode(), mode=0o600, replace=False)
    except OSError as error:
        raise UsageError(
            f"Cannot write the dashboard's token to {path}: {error.strerror}. Use --dashboard-token-file."
        ) from None
    return read_token(path)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check(request: web.BaseRequest, token: str) -> None:
    """Raises the refusal, if the request may not see the fleet."""
    if request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
        raise web.HTTPForbidden(text="Only the dashboard's own page may ask for this.\n")
    if token:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        right = hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
        if scheme.lower() != "bearer" or not right:
            raise web.HTTPUnauthorized(
                text="This needs the dashboard's token, as `Authorization: Bearer TOKEN`.\n",
                headers={"WWW-Authenticate": "Bearer"},
            )
    # DNS rebinding: a site can point its own name at 127.0.0.1, and its pages would pass for ours.
    elif not is_loopback(re.sub(r":\d+\Z", "", request.headers.get("Host", "")).strip("[]")):
        raise web.HTTPForbidden(
            text="Without a token, use the name localhost or 127.0.0.1. See --dashboard-token-file.\n"
        )
