"""The built-in task: next-token prediction on text, with a decoder of one of the built-in families."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from zerojax.config import Config
from zerojax.config.schema import DataConfig, EvalConfig, ModelConfig, SampleConfig
from zerojax.data import Dataset, Tokenizer, open_dataset
from zerojax.data.conversations import Conversation
from zerojax.data.documents import DocumentReader
from zerojax.data.held_out import Split
from zerojax.data.identity import DataIdentity
from zerojax.data.preview import show_rows
from zerojax.data.tokenizer import BYTES
from zerojax.engine.engine import Engine
from zerojax.errors import ConfigError
from zerojax.kernels.attention_sharded import check_divides
from zerojax.loss import LossFn
from zerojax.models import Llama, foreign, generate, language_model_loss, llama
from zerojax.models.assets import write_assets
from zerojax.models.flops import flops_per_token
from zerojax.models.pretrained import pretrained_builder
from zerojax.models.sampler import check_prompt
from zerojax.params.spec import UpdateSpec
from zerojax.params.trees import PyTree
from zerojax.pipeline.units import check_length
from zerojax.tasks.task import BaseTask, TaskData

_PROMPT_TOKENS = 16
_log = logging.getLogger("zerojax")


@dataclasses.dataclass
class LanguageTask(BaseTask):
    """`BaseTask` documents its methods."""

    kind = "language"

    model: ModelConfig
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    evaluation: EvalConfig = dataclasses.field(default_factory=EvalConfig)
    sampling: SampleConfig = dataclasses.field(default_factory=SampleConfig)
    seed: int = 0
    outputs: Sequence[str] = ()  # the folders that the run writes to, which hold no data
    loss_fn: LossFn = dataclasses.field(default_factory=lambda: language_model_loss)
    eval_fn: LossFn | None = None
    optimizer: optax.GradientTransformation | None = None
    other_tensors: Callable[[], bytes | None] | None = None  # reads what the source has beside its decoder
    has_pairs: bool = False  # whether a row is a preference pair

    def __post_init__(self) -> None:
        self.tokens_per_row = self.data.sequence_length * (1 + self.has_pairs)

    def resolved(self, config: Config) -> Config:
        length, chunks, mesh = self.data.sequence_length, config.pipeline.sequence_chunks, config.mesh
        if mesh.context > 1:
            parts = {"mesh.context": mesh.context, "mesh.tensor": mesh.tensor, "pipeline.sequence_chunks": chunks}
            check_divides("data.sequence_length", length, parts)
        if self.has_pairs and chunks > 1:
            raise ConfigError(
                "the loss of a preference pair needs the sums over its whole answers, which no chunk has; set "
                "pipeline.sequence_chunks to 1, and split long rows with mesh.context"
            )
        check_length(length, chunks)
        return config.model_copy(update={"model": self.model})

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.data.tokenizer or self.model.pretrained or BYTES, eos_from_config=not self.data.tokenizer)

    @functools.cached_property
    def _dataset(self) -> Dataset:
        return self._open(None)

    @property
    def _packs(self) -> bool:
        return not self.model.is_translated or foreign.pretrained(self.model).source.can_pack

    def _open(self, split: Split | None) -> Dataset:
        vocab_size = self.model.vocab_size
        return open_dataset(
            self.data, self.evaluation, self.tokenizer, vocab_size, outputs=self.outputs, split=split, packs=self._packs
        )

    def builder(self, *, needs_values: bool) -> Callable[[], Llama]:
        def build() -> Llama:
            if self.model.pretrained and (needs_values or self.model.is_translated):
                return pretrained_builder(self.model, self.seed, needs_values=needs_values)()
            model = Llama(self.model, nnx.Rngs(self.seed))
            if not needs_values:  # drawing a whole stack in float32 could take more memory than a step does
                nnx.update(model, jax.tree.map(jnp.zeros_like, nnx.state(model, nnx.Param)))
            return model

        return build

    def batch_shapes(self, rows: int) -> PyTree:
        """Rows are taken to hold several documents, unless the data is the default text."""
        dtypes = {"tokens": np.int32, "targets": np.int32, "mask": bool}
        dtypes |= {"segments": np.int32} if self.data.path and self._packs and not self.has_pairs else {}
        shape = (rows, *[2] * self.has_pairs, self.data.sequence_length)
        return {name: jax.ShapeDtypeStruct(shape, dtype) for name, dtype in dtypes.items()}

    def open_data(self, config: Config, split: Split | None = None) -> TaskData:
        dataset = self._dataset = self._open(split)
        if dataset.training.corpus.has_pairs != self.has_pairs:
            raise ConfigError(f"only some files of {dataset.training.corpus.name} have preference pairs; name those")
        if self.sampling.tokens:
            check_prompt(prompt := self._prompt(), self.model.vocab_size)
            llama.check_length(self.model, len(prompt) + self.sampling.tokens, "the sample", "lower sample.tokens")
        held_out = DataIdentity(dataset.held_out.corpus)
        data = TaskData(dataset.training, dataset.held_out, dataset.identity, held_out, dataset.amount, dataset.split)
        return data._replace(counts_rows=self.has_pairs)

    def show_rows(self, data: TaskData, count: int, seed: int) -> str:
        return show_rows(self._dataset.training, count, seed, self._decode)

    def count_flops(self, updates: Mapping[str, UpdateSpec]) -> float | None:
        if self.model.is_translated:
            return None
        length = self.data.sequence_length
        return (
            length * (1 + self.has_pairs) * flops_per_token(self.model, updates, length, has_reference=self.has_pairs)
        )

    def sample(self, engine: Engine) -> str | None:
        """A prompt and its continuation."""
        if not self.sampling.tokens:
            return None
        prompt = self._prompt()
        try:
            new = generate(
                engine.model,
                prompt,
                self.sampling.tokens,
                temperature=self.sampling.temperature,
                seed=self.seed,
                stop=[self.tokenizer.eos, *self._turn_ends()],
            )
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            _log.warning("no sample, since a copy of the model does not fit beside the engine; set sample.tokens to 0")
            return None
        return self._decode(prompt + new)

    def _decode(self, ids: Sequence[int]) -> str:
        tokenizer = self.tokenizer
        if tokenizer.name == BYTES and self.model.vocab_size > tokenizer.size:  # token files, of an unknown tokenizer
            return " ".join(map(str, ids))
        return tokenizer.decode(ids)

    def _turn_ends(self) -> Sequence[int]:
        """The tokens with which the data teaches the model to end its turn."""
        if not (self.data.path and (self.data.chat_template or self.tokenizer.chat_template)):
            return ()
        try:
            return self._dataset.training.corpus.stop_tokens
        except ConfigError:  # a run is exported even if its data is gone, and any chat shows how a turn ends
            chat = Conversation([{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello."}])
            return sorted(DocumentReader(self.data, self.tokenizer).chat.encode(chat, lambda _: None)[2])

    def _prompt(self) -> list[int]:
        """`sample.prompt`, or else the first held-out row's prompt or its first few tokens."""
        text, dataset = self.sampling.prompt, self._dataset
        corpus = dataset.training.corpus
        if text and corpus.has_chats:
            chat = dataset.reader.chat.render([{"role": "user", "content": text}], open_reply=True)
            return self.tokenizer.encode_all([chat])[0].tolist()
        if text:
            return self.tokenizer.encode(text)
        batch = (dataset.held_out if dataset.held_out.size else dataset.training).read(np.arange(1))
        tokens, mask = (batch[name].reshape(-1, self.data.sequence_length)[0] for name in ("tokens", "mask"))
        return tokens[: mask.argmax() + 1 if corpus.has_prompts and not mask[0] else _PROMPT_TOKENS].tolist()

    def write_assets(self, folder: Path) -> None:
        write_assets(
            folder,
            self.model,
            self.data.sequence_length,
            tokenizer=self.tokenizer if self.data.tokenizer or not self.model.pretrained else None,
            template=DocumentReader(self.data, self.tokenizer).template if self.data.chat_template else None,
            turn_ends=self._turn_ends(),
            other_tensors=self.other_tensors() if self.other_tensors else None,
        )
