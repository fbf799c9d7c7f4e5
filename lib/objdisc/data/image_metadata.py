"""Removing metadata from JPEG and PNG files, without decoding or changing their pixels.

Both functions copy only the parts on an allow-list, so unknown metadata and data after the image are dropped too.
"""

import re
import struct

_JPEG_START = b"\xff\xd8"
_JPEG_END = b"\xff\xd9"
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # excludes stuffed bytes, fill bytes and restart markers
_JPEG_START_OF_SCAN = 0xDA
# Frame headers, Huffman, arithmetic and quantization tables, scan headers, the line count and the restart interval.
_JPEG_CODING_MARKERS = frozenset({*range(0xC0, 0xC8), *range(0xC9, 0xD0), *range(0xDA, 0xDE)})
_JPEG_APP0 = 0xE0
_JPEG_APP2 = 0xE2
_JPEG_APP14 = 0xEE
_APPLICATION_HEADER_LENGTH = 12  # of JFIF before its thumbnail, and of Adobe's segment

_PNG_SIGNATURE_LENGTH = 8
_PNG_CHUNK_OVERHEAD = 12  # length, type and CRC
_PNG_KEPT_CHUNK_TYPES = frozenset(b"IHDR PLTE IDAT IEND tRNS gAMA cHRM sRGB iCCP cICP sBIT pHYs".split())


def strip_jpeg_metadata(content: bytes) -> bytes | None:
    """Return the first image of a JPEG file, with only its coded data, ICC profile, and JFIF and Adobe headers.

    Returns None if the image has no end marker.
    """
    parts = [_JPEG_START]
    match = _JPEG_MARKER.search(content)
    while match and match[0] != _JPEG_END:
        marker = match[0][1]
        payload_start = match.end() + 2
        payload_end = max(payload_start, match.end() + int.from_bytes(content[match.end() : payload_start]))
        payload = _filter_jpeg_payload(marker, content[payload_start:payload_end])
        if payload is not None:
            parts += [match[0], struct.pack(">H", len(payload) + 2), payload]
        match = _JPEG_MARKER.search(content, payload_end)
        if match and marker == _JPEG_START_OF_SCAN:
            parts.append(content[payload_end : match.start()])
    return b"".join([*parts, _JPEG_END]) if match else None


def strip_png_metadata(content: bytes) -> bytes | None:
    """Return the default image of a PNG file, with only its pixels, transparency, color space and resolution.

    Returns None if the file has no end chunk.
    """
    parts = [content[:_PNG_SIGNATURE_LENGTH]]
    offset = _PNG_SIGNATURE_LENGTH
    while offset + _PNG_CHUNK_OVERHEAD <= len(content):
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        chunk_end = offset + _PNG_CHUNK_OVERHEAD + length
        if chunk_type in _PNG_KEPT_CHUNK_TYPES:
            parts.append(content[offset:chunk_end])
        if chunk_type == b"IEND":
            return b"".join(parts)
        offset = chunk_end
    return None


def _filter_jpeg_payload(marker: int, payload: bytes) -> bytes | None:
    """Return the part of a segment that decoding needs, or None to drop the segment."""
    if marker in _JPEG_CODING_MARKERS or (marker == _JPEG_APP2 and payload.startswith(b"ICC_PROFILE\0")):
        return payload
    # These two headers determine the color transform.
    if marker == _JPEG_APP0 and payload.startswith(b"JFIF\0"):
        return payload[:_APPLICATION_HEADER_LENGTH] + bytes(2)  # a thumbnail of 0 x 0 pixels
    if marker == _JPEG_APP14 and payload.startswith(b"Adobe"):
        return payload[:_APPLICATION_HEADER_LENGTH]
    return None
