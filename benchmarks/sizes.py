"""The model that the speed benchmarks update."""


def transformer_base(divisor: int) -> list[int]:
    width, hidden, words = 512, 2048, 11_000
    attention, norm = [width * width] * 4, [width] * 2
    feed_forward = [width * hidden, hidden, hidden * width, width]
    encoder = attention + feed_forward + norm * 2
    decoder = attention * 2 + feed_forward + norm * 3
    sizes = encoder * 6 + decoder * 6 + [words * width] * 3
    return [size // divisor for size in sizes]
