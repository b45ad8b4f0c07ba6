"""`tw.Channel`, a one-way stream of values with back-pressure and a definite end, and `tw.merge`.

`_channel` has the calls, `_end` the protocol, and `_stream` the numbered messages beneath it.
Blocking calls, awaited ones and `_merge` all run that one protocol, through a `_gate`.
"""

from tensorwire.channel._channel import Channel
from tensorwire.channel._end import EndOfChannel
from tensorwire.channel._merge import Merge, merge
from tensorwire.channel._receiver import Receiver

__all__ = ["Channel", "EndOfChannel", "Merge", "Receiver", "merge"]
