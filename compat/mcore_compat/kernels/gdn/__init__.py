"""Gated DeltaNet (GDN). Per head, a `[key width, value width]` state S takes each token so:

    S = exp(decay) * S
    S = S + key (write * value - S' (erase * key))'
    output = S' query

GDN has one decay per head, and one gate as both `erase` and `write`. GDN2 has each per channel.
"""
