"""How good the model is so far: its loss on held-out rows, and a sample of its text."""

import logging

import jax
import numpy as np

from zerojax.data import Dataset
from zerojax.data.batches import one_pass
from zerojax.data.rows import Subset
from zerojax.data.tokenizer import BYTES
from zerojax.engine import Engine
from zerojax.models import generate

_PROMPT_TOKENS = 16
_log = logging.getLogger("zerojax")


def held_out_loss(engine: Engine, source: Subset) -> dict[str, float]:
    """The mean `loss` over all counted tokens, and their `count`."""
    rows, total, count = engine.config.batch.size, 0.0, 0.0
    assert rows
    for batch in one_pass(source, rows=rows, local_rows=engine.local_rows(rows)):
        result = engine.evaluate(batch)
        total += float(result["loss"]) * float(result["count"])
        count += float(result["count"])
    return {"loss": total / max(count, 1), "count": round(count)}


def sample(engine: Engine, data: Dataset) -> str | None:
    """A prompt and its continuation. Every process must call it."""
    config, tokenizer = engine.config, data.reader.tokenizer
    if not config.sample.tokens:
        return None
    prompt, stop = sample_prompt(config.sample.prompt, data), [tokenizer.eos]
    try:
        new = generate(
            engine.model,
            prompt,
            config.sample.tokens,
            temperature=config.sample.temperature,
            seed=config.seed,
            stop=stop,
        )
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        _log.warning("no sample, since a copy of the model does not fit beside the engine; set sample.tokens to 0")
        return None
    if tokenizer.name == BYTES and config.model.vocab_size > tokenizer.size:  # token files, of an unknown tokenizer
        return " ".join(map(str, prompt + new))
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in tokenizer.decode(prompt + new))


def sample_prompt(text: str | None, data: Dataset) -> list[int]:
    """By default the first held-out row's prompt, or its first few tokens."""
    reader, has_prompts = data.reader, data.training.rows.corpus.has_prompts
    if text and data.training.rows.corpus.has_chats:
        chat = reader.chat.render([{"role": "user", "content": text}], open_reply=True)
        return reader.tokenizer.encode_all([chat])[0].tolist()
    if text:
        return reader.tokenizer.encode(text)
    batch = (data.held_out if data.held_out.size else data.training).read(np.arange(1))
    size = batch["mask"][0].argmax() + 1 if has_prompts else _PROMPT_TOKENS
    return batch["tokens"][0, :size].tolist()
