"""DeepSeek sparse attention (DSA), with no tensor that grows as tokens by tokens.

A *selection* is an int32 `[queries, k]` tensor of key rows, with -1 in the places left empty.
The modules that end in `_triton` are imported only for tensors on a GPU.
"""
