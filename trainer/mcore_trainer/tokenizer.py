"""Loads the tokenizer that a model was trained with."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .errors import InputError, reading
from .models.source import Source


def load_tokenizer(source: Source) -> Any:
    """`tokenizer.json` decides, where there is one.

    The classes that `tokenizer_config.json` may name take only the vocabulary from that file, and
    put their own normalizer, pre-tokenizer and decoder around it.
    """
    from transformers import PreTrainedTokenizerFast

    # With no files, transformers would quietly make a tokenizer with an empty vocabulary.
    if not source.has_tokenizer:
        raise InputError(f"{source.folder} has no tokenizer files.")
    with reading(f"the tokenizer in {source.folder}"):
        if not (source.folder / "tokenizer.json").is_file():
            return _as_labelled(source.folder)
        tokenizer = PreTrainedTokenizerFast.from_pretrained(source.folder)
        if tokenizer.eos_token is None:  # Older files leave special tokens to the class's defaults.
            vocabulary = tokenizer.get_vocab()
            named = _as_labelled(source.folder).special_tokens_map
            tokenizer.add_special_tokens({k: x for k, x in named.items() if x in vocabulary})
        return tokenizer


def _as_labelled(folder: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
