"""How fast each codec encodes and decodes float32 on one core.

    python benchmarks/codec_speed.py [--mib 16]

Rates count the bytes of the original array, and are the median of the repeats.
"""

import argparse
import statistics
import time

import numpy as np

from tensorwire import codecs

CODECS = [
    codecs.Cast("float16"),
    codecs.Cast("bfloat16"),
    *(codecs.Quantize(bits) for bits in range(8, 0, -1)),
    codecs.Quantize(8, 128),
    codecs.Quantize(8, stochastic=True),
    codecs.Quantize(3, 128, stochastic=True),
    codecs.TopK(0.01, error_feedback=False),
    codecs.TopK(0.01),
    codecs.TopK(0.1),
]


def median_seconds(function, arguments):
    times = []
    for argument in arguments:
        start = time.perf_counter()
        function(argument)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=float, default=16, help="the size of the array")
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    random = np.random.default_rng(0)
    count = int(options.mib * 2**18)
    arrays = [random.standard_normal(count, np.float32) for _ in range(options.repeats)]
    gigabytes = arrays[0].nbytes / 1e9
    print(f"{'codec':40}{'smaller by':>12}{'encode GB/s':>13}{'decode GB/s':>13}")
    for codec in CODECS:
        encoder = codecs.Encoder(codec)
        encoding = median_seconds(encoder.encode, arrays)
        decoding = median_seconds(codecs.decode, [encoder.encode(arrays[0])] * options.repeats)
        ratio = codec.bytes_in / codec.bytes_out
        print(f"{codec!r:40}{ratio:12.2f}{gigabytes / encoding:13.2f}{gigabytes / decoding:13.2f}")


if __name__ == "__main__":
    main()
