from warmroute_core.events import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    EventDecoder,
    encode_events,
)


def test_events_are_the_same_wherever_the_stream_is_cut():
    events = [BlockStored([1], None, [5, 6], 2, "é\n", "s"), BlockRemoved([1]), AllBlocksCleared()]
    data = b"\n" + encode_events(events[:1]) + b"\n\n" + encode_events(events[1:])
    for cut in range(len(data)):
        decoder = EventDecoder()
        assert decoder.feed(data[:cut]) + decoder.feed(data[cut:]) == events
