"""Lossy compression of floating-point arrays, for slow links.

Give a codec to a `tw.Channel`, to `tensorwire.autograd` or to a `tensorwire.params.Client`:

    channel = tw.Channel(comm, 1, codec=codecs.Quantize(bits=8))

The receiver gets the original tree, kinds, dtypes and shapes. Leaves other than arrays of float16,
bfloat16, float32 and float64 pass untouched.
"""

from tensorwire.codecs._base import Codec
from tensorwire.codecs._cast import Cast
from tensorwire.codecs._feedback import Encoder, ErrorFeedback
from tensorwire.codecs._messages import checked, decode, describe, encode, from_description
from tensorwire.codecs._quantize import Quantize
from tensorwire.codecs._top_k import TopK

__all__ = [
    "Cast",
    "Codec",
    "Encoder",
    "ErrorFeedback",
    "Quantize",
    "TopK",
    "checked",
    "decode",
    "describe",
    "encode",
    "from_description",
]
