"""What a URL serves. Its ending does not say, and FFmpeg takes everything for a video."""

import base64
import http.client
import urllib.request
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from detr_yaml.data.image_io import JPEG_START, is_tiff
from detr_yaml.utils.errors import UserError

TIMEOUT_SECONDS = 10
_MOST_BYTES = 2**31  # of a picture


class Served(NamedTuple):
    picture: bytes | None = None
    is_finite: bool = False  # a file of a stated length, and no playlist


def look_at(url: str) -> Served:
    """Of a server that refuses, as one that asks for a digest login does, nothing is known."""
    try:
        parts = urlsplit(url)
        request = urllib.request.Request(parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl())
        if parts.username:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            start = response.read(16)
            if not _is_picture(start, response.headers.get_content_type(), parts.path):
                return Served(is_finite=response.length is not None and not start.startswith(b"#EXTM3U"))
            content = start + response.read(_MOST_BYTES)
    except (OSError, ValueError, http.client.HTTPException):
        return Served()
    if len(content) > _MOST_BYTES:
        raise UserError(f"{url} is past the limit of {_MOST_BYTES // 2**30} GB for a picture")
    return Served(content, is_finite=True)


def _is_picture(start: bytes, content_type: str, path: str) -> bool:
    if content_type.startswith(("video/", "multipart/", "image/gif")) or path.lower().endswith((".mjpg", ".mjpeg")):
        return False
    return content_type.startswith("image/") or start.startswith((JPEG_START, b"\x89PNG")) or is_tiff(start)
