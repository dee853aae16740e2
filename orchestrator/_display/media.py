"""Names the media that a snippet showed, and embeds them in HTML."""

import base64
import re

from orchestrator._display.protocols import ShownImage

# A store or a worker may give any type, and one such as SVG or HTML could hold code.
_SAFE_TYPE = re.compile(
    r"image/(png|jpeg|gif|webp)|(audio|video)/[a-z0-9-]+"
    r"|application/(pdf|msword|vnd\.ms-excel|vnd\.openxmlformats-officedocument\.[a-z.]+)"
)
_EXTENSIONS = {
    **{"audio/mpeg": "mp3", "audio/mp4": "m4a", "video/quicktime": "mov", "video/3gpp": "3gp"},
    **{"video/x-matroska": "mkv", "video/x-msvideo": "avi", "video/x-flv": "flv"},
    **{"video/x-ms-wmv": "wmv", "application/msword": "doc", "application/vnd.ms-excel": "xls"},
}
_OFFICE_EXTENSIONS = {"document": "docx", "sheet": "xlsx", "presentation": "pptx"}


def file_name(media: ShownImage, number: int) -> str:
    kind, _, subtype = media.media_type.partition("/")
    extension = _OFFICE_EXTENSIONS.get(subtype.rpartition(".")[2], subtype)
    kind = "document" if kind == "application" else kind
    return f"{kind}-{number}.{_EXTENSIONS.get(media.media_type, extension)}"


def can_embed(media: ShownImage) -> bool:
    return bool(_SAFE_TYPE.fullmatch(media.media_type))


def data_url(media: ShownImage) -> str:
    return f"data:{media.media_type};base64,{base64.b64encode(media.data).decode()}"


def element(media: ShownImage, number: int) -> str:
    """Write media that `can_embed` allows. A document is only offered for download."""
    kind, url = media.media_type.partition("/")[0], data_url(media)
    if kind == "image":
        return f'<img src="{url}" alt="An image that the snippet showed">'
    if kind in ("audio", "video"):
        return f'<{kind} controls preload="none" src="{url}"></{kind}>'
    name = file_name(media, number)
    return f'<a download="{name}" href="{url}">{name} ({len(media.data):,} bytes)</a> '
