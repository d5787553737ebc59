"""Records a few steps of TRL's DPOTrainer on a tiny model: python -m tests.lora.recording. It needs trl and peft."""

import json
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from tests.common import normal
from tests.models.test_pretrained import TENSORS, write

RECORDED = Path(__file__).with_name("recorded_dpo.json")
STEPS, RATE, BETA = 4, 0.02, 0.2
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_WORDS = [
    ("sky is", " blue.", " green and loud."),
    ("a cat", " purrs", " barks."),
    ("ice: ", "cold", "hot"),
    ("2", "2", ""),
]


def _said(role, text):
    return [{"role": role, "content": text.strip() or "no"}]


FORMS = {
    "strings": [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in _WORDS],
    "strings without a prompt": [{"chosen": p + c, "rejected": p + r} for p, c, r in _WORDS[:3] + _WORDS[:1]],
    "chats": [
        {"prompt": _said("user", p), "chosen": _said("assistant", c), "rejected": _said("assistant", r)}
        for p, c, r in _WORDS
    ],
    "chats without a prompt": [
        {"chosen": _said("user", p) + _said("assistant", c), "rejected": _said("user", p) + _said("assistant", r)}
        for p, c, r in _WORDS
    ],
}
RUNS = [("strings", False), ("strings without a prompt", True), ("chats", True), ("chats without a prompt", False)]


def write_model(folder):
    """A Llama with a token for each character and for a few pairs, and beside it, adapters whose B is zero."""
    import tokenizers

    pieces = ["<s>", "</s>", *sorted(set("abcdefghijklmnopqrstuvwxyz2.: \n")), " b", "s ", " c"]
    merges = [(" ", "b"), ("s", " "), (" ", "c")]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.add_special_tokens(pieces[:2])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tables = normal(1, **dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (len(pieces), 16)))
    base = write(folder / "base", TENSORS | tables, vocab_size=len(pieces), eos_token_id=1, bos_token_id=0)
    tokenizer.save(str(base / "tokenizer.json"))
    settings = {"eos_token": "</s>", "bos_token": "<s>", "pad_token": "</s>", "chat_template": TEMPLATE}
    (base / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))

    (adapters := folder / "adapters").mkdir()
    modules = [f"base_model.model.model.layers.{layer}.mlp.down_proj" for layer in range(3)]
    factors = normal(2, **{f"{module}.lora_A.weight": (2, 20) for module in modules})
    factors |= {f"{module}.lora_B.weight": np.zeros((16, 2), np.float32) for module in modules}
    safetensors.numpy.save_file(factors, adapters / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["down_proj"], "lora_dropout": 0.5}
    (adapters / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": str(base)}))
    return base, adapters


def record(form, has_lora):
    import datasets
    import peft
    import transformers
    import trl

    with tempfile.TemporaryDirectory() as folder:
        base, adapters = write_model(Path(folder))
        model, reference = (transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32") for _ in range(2))
        settings = trl.DPOConfig(
            folder,
            beta=BETA,
            max_steps=STEPS,
            per_device_train_batch_size=4,
            optim="sgd",
            learning_rate=RATE,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            logging_steps=1,
            bf16=False,
            use_cpu=True,
            report_to=[],
            save_strategy="no",
        )
        trainer = trl.DPOTrainer(
            peft.PeftModel.from_pretrained(model, adapters, is_trainable=True) if has_lora else model,
            None if has_lora else reference,
            settings,
            train_dataset=datasets.Dataset.from_list(FORMS[form]),
            processing_class=transformers.AutoTokenizer.from_pretrained(base),
        )
        trainer.train()
    names = {"loss": "loss", "margin": "rewards/margins", "accuracy": "rewards/accuracies"}
    names |= {"chosen_reward": "rewards/chosen", "rejected_reward": "rewards/rejected"}
    return {ours: [step[theirs] for step in trainer.state.log_history[:STEPS]] for ours, theirs in names.items()}


if __name__ == "__main__":
    import trl

    runs = {form: record(form, has_lora) for form, has_lora in RUNS}
    RECORDED.write_text(json.dumps({"trl": trl.__version__, "runs": runs}, indent=1) + "\n")
