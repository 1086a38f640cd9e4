"""Seeded random shapes (M, N, K) of matmuls, for the fit of the cost model and for the benchmarks."""

import math

# Width, MLP width, and the widths of Q and of K, from the configurations of public language models.
LAYERS = [
    (768, 3072, 768, 768),  # GPT-2, BERT
    (1024, 3072, 2048, 1024),  # Qwen3 0.6B
    (1536, 8960, 1536, 256),  # Qwen2.5 1.5B
    (2048, 8192, 2048, 512),  # Llama 3.2 1B
    (2304, 9216, 2048, 1024),  # Gemma 2 2B
    (2560, 9728, 4096, 1024),  # Qwen3 4B
    (3072, 8192, 3072, 1024),  # Llama 3.2 3B
    (3584, 18944, 3584, 512),  # Qwen2.5 7B
    (3584, 14336, 4096, 2048),  # Gemma 2 9B
    (4096, 11008, 4096, 4096),  # Llama 2 7B
    (4096, 14336, 4096, 1024),  # Llama 3 8B
    (5120, 13824, 5120, 5120),  # Llama 2 13B
    (5120, 25600, 8192, 1024),  # Qwen3 32B
    (7168, 2048, 1536, 576),  # DeepSeek-V3's experts and projections
    (8192, 28672, 8192, 1024),  # Llama 3 70B
]


def log_uniform(rng, low, high, multiple=1):
    return multiple * math.ceil(math.exp(rng.uniform(math.log(low), math.log(high))) / multiple)


def random_shape(rng):
    """From a few microseconds to a millisecond; M is anything, and N and K are mostly round."""
    while True:
        m = log_uniform(rng, *rng.choice([(4, 512), (256, 32768), (1024, 16384)]), rng.choice([1, 64, 256]))
        n, k = (
            log_uniform(rng, low, 20000, rng.choice([8, 64, 128, 256, 256]))
            for low in (rng.choice([48, 700]), 200)
        )
        if 2e8 < 2 * m * n * k < 5e11:
            return m, n, k


def serving_shape(rng):
    """2 to 1,024 tokens against a real layer, which tensor parallelism may have cut in two or four."""
    width, hidden, q, k = rng.choice(LAYERS)
    cards = rng.choice([1, 1, 2, 4]) if width >= 4096 else 1
    into = [(n // cards, width) for n in (q + 2 * k, q, hidden, 2 * hidden)]
    back = [(width, n // cards) for n in (q, hidden)]
    return log_uniform(rng, rng.choice([1.5, 24]), 1024, rng.choice([1, 8, 32])), *rng.choice(into + back)
