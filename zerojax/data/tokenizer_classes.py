"""Builds the tokenizer that transformers builds from a folder, which can differ from its `tokenizer.json`.

The tokenizer classes of the built-in families take the vocabulary from that file, but split text in their own way and
have default special tokens. Every class then adds the tokens that the folder's other files list.
"""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

PLAIN = "PreTrainedTokenizer"  # any class that takes `tokenizer.json` as it is. Names here lack their `Fast`.
GPT2, QWEN2, LLAMA, GEMMA = "GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizer", "GemmaTokenizer"
BYTE_LEVEL = (GPT2, QWEN2)

_END = "<|endoftext|>"
_DEFAULT_TOKENS = {
    GPT2: {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    QWEN2: {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    LLAMA: {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    GEMMA: {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
}
# By `model_type`: the class for a tokenizer that declares none, and the class that overrules any that it declares.
_USUAL_CLASS = {"gpt2": GPT2, "qwen3": QWEN2, "qwen3_moe": QWEN2, "gemma3": GEMMA, "gemma3_text": GEMMA}
_FORCED_CLASS = {"qwen2": QWEN2, "mistral": PLAIN, "mixtral": PLAIN}
_ROLES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]  # in the order of new ids
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_QWEN2_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def choose_class(settings: Mapping[str, Any], config: Mapping[str, Any]) -> str:
    """The class that `AutoTokenizer` takes, given `tokenizer_config.json` and the model's `config.json`."""
    model_type = str(config.get("model_type"))
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class") or _USUAL_CLASS.get(model_type)
    name = _FORCED_CLASS.get(model_type) or str(declared).removesuffix("Fast")
    return name if name in _DEFAULT_TOKENS else PLAIN


def fits(name: str, stored: tokenizers.Tokenizer) -> bool:
    """Whether the class writes text in the letters of this vocabulary. One that does not would drop some of it."""
    is_byte_level = "ByteLevel" in repr((stored.pre_tokenizer, stored.decoder))
    return isinstance(stored.model, tokenizers.models.BPE) and is_byte_level == (name in BYTE_LEVEL)


def special_tokens(name: str, settings: Mapping[str, Any]) -> dict[str, AddedToken]:
    """The tokens that have a role, such as `eos_token`."""
    extra = settings.get("extra_special_tokens")
    named = dict.fromkeys(_ROLES) | _DEFAULT_TOKENS.get(name, {})
    named |= {key: value for key, value in settings.items() if key.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    return {role: _token(value, special=True) for role, value in named.items() if value and _is_token(value)}


def build(
    name: str, stored: tokenizers.Tokenizer, settings: Mapping[str, Any], added_ids: Mapping[str, int]
) -> tokenizers.Tokenizer:
    """`added_ids` is the contents of `added_tokens.json`, which older folders have."""
    roles = special_tokens(name, settings)
    extra = settings.get("extra_special_tokens")
    unnamed = extra if extra and isinstance(extra, list) else settings.get("additional_special_tokens") or []
    special = [*roles.values(), *(_token(value, special=True) for value in unnamed)]
    texts = {token.content for token in special}

    by_id = {index: AddedToken(text, special=text in texts) for text, index in added_ids.items()}
    by_id |= stored.get_added_tokens_decoder()
    by_id |= {int(index): _token(value) for index, value in (settings.get("added_tokens_decoder") or {}).items()}
    listed = {token.content: token for _, token in sorted(by_id.items())}
    for token in special:
        listed.setdefault(token.content, token)
    for token in roles.values():
        listed[token.content].special = True

    inner = stored if name == PLAIN else _with_splitting_of(name, stored, settings)
    inner.add_tokens(list(listed.values()))
    if name == QWEN2:  # it resets their flags
        inner.add_tokens([AddedToken(token.content, special=True) for token in special])
    inner.encode_special_tokens = bool(settings.get("split_special_tokens"))
    return inner


def _is_token(value: Any) -> bool:
    return isinstance(value.get("content") if isinstance(value, dict) else value, str)


def _token(value: str | Mapping[str, Any], **overrides: bool) -> AddedToken:
    if isinstance(value, str):
        return AddedToken(value, **overrides)
    return AddedToken(value["content"], **{flag: value[flag] for flag in FLAGS if flag in value} | overrides)


def _with_splitting_of(name: str, stored: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    inner = tokenizers.Tokenizer(stored.model)
    inner.model.dropout, inner.model.ignore_merges = None, False
    inner.model.byte_fallback = inner.model.fuse_unk = name not in BYTE_LEVEL
    if stored.post_processor:
        inner.post_processor = stored.post_processor
    adds_space = settings.get("add_prefix_space")
    adds_space = name == LLAMA if adds_space is None else bool(adds_space)
    if name in BYTE_LEVEL:
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=name == GPT2)
        inner.decoder = decoders.ByteLevel()
        if name == QWEN2:
            split = pre_tokenizers.Split(tokenizers.Regex(_QWEN2_PIECES), "isolated")
            inner.pre_tokenizer = pre_tokenizers.Sequence([split, inner.pre_tokenizer])
            inner.normalizer = normalizers.NFC()
        return inner
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if name == GEMMA:
        inner.normalizer = normalizers.Replace(" ", "▁")
    else:
        scheme = "never" if not adds_space else "always" if settings.get("legacy") else "first"
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        steps += [decoders.Strip(" ", left=1)] if adds_space else []
    inner.decoder = decoders.Sequence(steps)
    return inner
