import contextlib

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from disco_py.protocol import messages as m
from disco_py.protocol.frames import CHUNK, Assembler, frames, header

SUMMAND = m.Summand(attempt=1, sum="update")
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=5)
    | st.binary(max_size=33)
    | st.builds(msgpack.Timestamp, st.integers(0, 99)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text(max_size=5) | st.binary(max_size=2), inner, max_size=3)
    ),
    max_leaves=6,
)


def assembler(limit=2**22):
    made = Assembler((*m.UP, *m.DOWN))
    made.max_payload = limit
    return made


@pytest.mark.parametrize("size", [0, 1, CHUNK, 3 * CHUNK + 1])
def test_a_payload_travels_in_chunks_and_arrives_only_when_whole(size):
    payload, receiver = bytes(range(256)) * (size // 256) + bytes(size % 256), assembler()
    *early, (message, received) = [receiver.feed(bytes(f)) for f in frames(SUMMAND, payload)]
    assert early == [None] * -(-size // CHUNK)
    assert (message, bytes(received[:])) == (SUMMAND, payload)


@settings(max_examples=500)
@given(st.lists(st.binary(max_size=60), min_size=1, max_size=3))
def test_arbitrary_bytes_raise_only_protocol_errors(junk):
    receiver = assembler()
    with pytest.raises(m.ProtocolError):
        for frame in junk:
            receiver.feed(frame)


@settings(max_examples=500)
@given(st.sampled_from((*m.UP, *m.DOWN)), st.data())
def test_arbitrary_fields_give_a_message_of_that_type_or_a_protocol_error(kind, data):
    fields = data.draw(st.dictionaries(st.sampled_from([*kind.model_fields, "x", b"y"]), VALUES))
    frame = msgpack.packb({"v": m.VERSION, "type": kind.__name__, "size": 0, **fields})
    with contextlib.suppress(m.ProtocolError):
        message, _ = assembler().feed(frame)
        assert type(message) is kind


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        ([msgpack.packb({"v": 2, "type": "Synced", "size": 0})], "same release"),
        ([header(SUMMAND, 101)], "at most 100 bytes"),
        ([header(m.Synced(), 1)], "at most 0 bytes"),
        ([header(SUMMAND, 4), b"12345"], "size that was announced"),
        ([header(SUMMAND, 4), b""], "size that was announced"),
        ([b"\x91" * 100_000], "msgpack"),
        ([b"\xdd\xff\xff\xff\xff"], "msgpack"),
        (["hello"], "text frame"),
    ],
    ids=range(8),
)
def test_a_frame_that_breaks_the_rules_is_explained(sent, words):
    receiver = assembler(limit=100)
    with pytest.raises(m.ProtocolError, match=words):
        for frame in sent:
            receiver.feed(frame)
