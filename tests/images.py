"""Image files for tests. The host never decodes one, so a signature and any bytes will do."""

import base64

SIGNATURES = {
    "image/png": b"\x89PNG\r\n\x1a\n",
    "image/jpeg": b"\xff\xd8\xff\xe0",
    "image/gif": b"GIF89a\xff",
    "image/webp": b"RIFF\xff\n\0\0WEBP",
}
MB = 2**20


def png(number: int = 0, size: int = 100) -> bytes:
    """Give a PNG of `size` bytes, which is different for each number."""
    return (SIGNATURES["image/png"] + number.to_bytes(4)).ljust(size, b"\xfb")


def block(data):
    """Make the content block in which an MCP server sends a PNG."""
    return {"type": "image", "data": base64.b64encode(data).decode(), "mimeType": "image/png"}


def data_of(holder):
    """List the bytes of the images of a result, an outcome or a node."""
    return [image.data for image in holder.images]
