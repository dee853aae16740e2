"""Tells the type of an image, a document, a recording or a video from its first bytes."""

import re

_OFFICE = "application/vnd.openxmlformats-officedocument."
_MP3_FRAME = rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]"
# These are the formats that providers and browsers read. SVG is left out because it can hold code.
_CERTAIN = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF.{4}WEBP",
    "application/pdf": rb"%PDF-\d\.\d",
    "audio/wav": rb"RIFF.{4}WAVE",
    "audio/mpeg": rb"ID3[\x02-\x04]\0|" + _MP3_FRAME + rb".{2,36}(?:Xing|Info)",
    "audio/flac": rb"fLaC[\0\x80]",
    "video/ogg": rb"OggS\0.{23}\x80theora",
    "audio/ogg": rb"OggS\0",
    "audio/aiff": rb"FORM.{4}AIF[FC]",
    "audio/mp4": rb"\0.{3}ftypM4[AB] ",
    "video/quicktime": rb"\0.{3}ftypqt  ",
    "video/3gpp": rb"\0.{3}ftyp3g",
    "video/mp4": rb"\0.{3}ftyp(?:iso[m2-9]|mp4[12]|avc1|dash|M4V |MSNV|XAVC|mmp4)",
    "video/webm": rb"\x1aE\xdf\xa3.{0,60}webm",
    "video/x-matroska": rb"\x1aE\xdf\xa3.{0,60}matroska",
    "video/x-msvideo": rb"RIFF.{4}AVI ",
    "video/x-flv": rb"FLV\x01",
    "video/x-ms-wmv": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
}
# Other data begins in these ways too often, so they count only beside a type that agrees.
_IF_DECLARED = {
    "audio/mpeg": _MP3_FRAME,
    "audio/mp3": _MP3_FRAME,
    "audio/aac": rb"\xff[\xf0\xf1\xf8\xf9]",
    "video/mpeg": rb"\0\0\x01[\xb3\xba]",
    "video/mp4": rb".{4}ftyp",
    "application/msword": rb"\xd0\xcf\x11\xe0",
    "application/vnd.ms-excel": rb"\xd0\xcf\x11\xe0",
    f"{_OFFICE}wordprocessingml.document": rb"PK\x03\x04",
    f"{_OFFICE}spreadsheetml.sheet": rb"PK\x03\x04",
    f"{_OFFICE}presentationml.presentation": rb"PK\x03\x04",
}
_SIGNATURE = re.compile(b"|".join(b"(%b)" % each for each in _CERTAIN.values()), re.DOTALL)
_TYPES = list(_CERTAIN)
_MAY_HAVE_NO_PICTURE = ("video/mp4", "video/webm")


def media_type_of(data: bytes, declared: str = "") -> str | None:
    """The bytes decide, and not the `declared` type, because a provider refuses a wrong one."""
    declared = declared[:100].partition(";")[0].strip().lower()
    if match := _SIGNATURE.match(data):
        found = _TYPES[(match.lastindex or 1) - 1]
        is_sound = found in _MAY_HAVE_NO_PICTURE and declared.startswith("audio/")
        return found.replace("video/", "audio/") if is_sound else found
    if declared in _IF_DECLARED and re.match(_IF_DECLARED[declared], data, re.DOTALL):
        return declared.replace("mp3", "mpeg")
    return None
