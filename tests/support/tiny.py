"""Tiny tokenizers, models and adapters with random weights. They need no download."""

import json
import random

import peft
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SPECIAL = ["<|bos|>", "<|start|>", "<|end|>"]
WORDS = (  # noqa: SIM905
    "the a of to and cache block prefix token replica gateway route warm cold fast slow river "
    "stone light paper window garden winter orange silver market number answer question because"
).split()
VOCABULARY = 512

_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    # At the default scale attention is nearly uniform, and a wrong key would go unnoticed.
    "initializer_range": 0.3,
}
_MIXED = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _SHAPE | _MIXED | {"head_dim": 16, "query_pre_attn_scalar": 4}
_UNTIED = {"tie_word_embeddings": False}  # tied, a random model repeats its last token
FAMILIES = {
    "llama": _SHAPE,
    "qwen2": _SHAPE | _MIXED | {"use_sliding_window": True},
    "qwen3": _SHAPE | {"head_dim": 16},
    "mistral": _SHAPE | {"sliding_window": 11},
    "gemma2": _GEMMA | _UNTIED | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 20.0},
    "gemma3_text": _GEMMA | _UNTIED,
    "gpt2": _UNTIED
    | {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.3},
}


def words(count, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def tokens(count, seed):
    return random.Random(seed).choices(range(len(SPECIAL), 300), k=count)


def byte_level_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    return _train(backend, special_tokens=SPECIAL, initial_alphabet=alphabet)


def sentencepiece_tokenizer():
    """As Llama 2's: a space before the first word, a BOS token, and bytes for what is unknown."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    _train(trained, special_tokens=[*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))])
    merges = [tuple(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
    backend = Tokenizer(models.BPE(trained.get_vocab(), merges, byte_fallback=True))
    backend.add_special_tokens(SPECIAL)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing(
        single="<|bos|> $A", special_tokens=[("<|bos|>", 0)]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return _wrap(backend)


def _train(backend, **settings):
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, show_progress=False, **settings)
    backend.train_from_iterator([words(2000, seed=0), "system user assistant"], trainer)
    return _wrap(backend)


def _wrap(backend):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|bos|>",
        eos_token="<|end|>",
        chat_template=CHAT_TEMPLATE,
    )


def save_model(folder, family, **overrides):
    settings = FAMILIES.get(family, _SHAPE) | overrides
    config = transformers.AutoConfig.for_model(
        family, bos_token_id=0, eos_token_id=2, pad_token_id=0, **settings
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return str(folder)


def save_fixed_model(folder):
    """Its weights come from no random generator, so they are the same with any torch."""
    folder.mkdir()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = {"model_type": "llama", "vocab_size": 512, "num_hidden_layers": 2} | sizes
    (folder / "config.json").write_text(json.dumps(config))
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(folder))
    weights = {
        name: ((torch.arange(each.numel()) ** 2 * 37 + len(name)) % 1021 / 1024 - 0.5).view_as(each)
        for name, each in model.state_dict().items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    byte_level_tokenizer().save_pretrained(folder)
    return str(folder)


def save_adapter(folder, model, seed, strength=0.2, **settings):
    base = stock_model(model)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
    config = peft.LoraConfig(fan_in_fan_out=base.config.model_type == "gpt2", **defaults | settings)
    torch.manual_seed(seed)
    tuned = peft.get_peft_model(base, config)
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=strength)
    tuned.save_pretrained(folder)
    return str(folder)


def stock_model(model, adapter=None):
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )
    return peft.PeftModel.from_pretrained(stock, adapter).eval() if adapter else stock


def stock_greedy(stock, prompt, count, **settings):
    """What transformers' own `generate` says, carrying on past the end-of-sequence token."""
    ids = torch.tensor([prompt])
    output = stock.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        **settings,
    )
    return output[0, len(prompt) :].tolist()
