"""The wire's decoder, against msgspec's, which decodes a frame in one piece and has no limits."""

from unittest import mock

import anyio
import msgspec
from hypothesis import strategies as st

from sandbox._host.base.errors import GuestLost
from sandbox._host.values import frames
from sandbox._wire import messages
from sandbox._wire.packing import decode_extension, pack
from tests.fuzz.properties import for_all
from tests.fuzz.strategies import EDITS, PLAIN_VALUES, TEXTS, edited

RAW = (PLAIN_VALUES | st.builds(lambda v, n: [[v] * n], PLAIN_VALUES, st.integers(2, 9))).map(
    lambda value: msgspec.Raw(pack(value))
)
NAMES = st.lists(TEXTS, max_size=3)
SAVED = st.builds(messages.Saved, st.none() | st.binary(max_size=8), NAMES, NAMES)
FAILURES = st.builds(messages.Failure, st.just("runtime"), TEXTS, st.none() | st.integers(0, 999))
FRAMES = st.one_of(
    st.builds(messages.Call, TEXTS, RAW, RAW),
    st.builds(messages.Done, RAW, st.none() | FAILURES, NAMES, st.none() | SAVED),
    st.builds(messages.Print, st.binary(max_size=8)),
    SAVED,
).map(msgspec.msgpack.encode)
# These are well formed, but their fields hold anything at all.
MISTYPED = st.builds(
    lambda tag, fields: pack([tag, *fields]),
    st.sampled_from(["Call", "Done", "Print", "Saved", "Ready", "Unavailable", "StateChecked"]),
    st.lists(PLAIN_VALUES | NAMES, max_size=5),
)
PIECE_SIZES = st.integers(1, 12)

_whole = msgspec.msgpack.Decoder(messages.ToHost, ext_hook=decode_extension)


def decoded(frame, piece_size):
    """The message's `repr`, which tells 1 from 1.0 and shows the order of keys, or `None`."""
    with mock.patch.multiple(frames, _STEPS_PER_PIECE=piece_size, SMALL_FRAME=piece_size):
        try:
            return repr(anyio.run(frames.decode, bytearray(frame)))
        except GuestLost:
            return None


@for_all(FRAMES, PIECE_SIZES, examples=100)
def a_frame_is_decoded_as_msgspec_decodes_it(frame, piece_size):
    expected = repr(_whole.decode(frame))
    assert decoded(frame, piece_size) == decoded(frame, frames._STEPS_PER_PIECE) == expected


@for_all(st.builds(edited, FRAMES, EDITS) | MISTYPED | st.binary(), PIECE_SIZES, examples=200)
def any_bytes_are_refused_or_decoded_as_msgspec_decodes_them(frame, piece_size):
    for size in (piece_size, frames._STEPS_PER_PIECE):
        if found := decoded(frame, size):
            assert found == repr(_whole.decode(frame))
