"""Writes a small Llama's config and tokenizer, its data, and train.yaml. Usage: TEXT STEPS"""

import json
import sys
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

verses, steps = Path(sys.argv[1]).read_text().splitlines()[:5000], int(sys.argv[2])
Path("verses.jsonl").write_text("".join(json.dumps({"text": one}) + "\n" for one in verses))
letters = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
Path("llama").mkdir()
tokenizer.save("llama/tokenizer.json")
files = {
    "llama/tokenizer_config.json": {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
    },
    "llama/config.json": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": len(letters),
        "hidden_size": 128,
        "intermediate_size": 384,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "fuse_rms_norm": False,
    },
    "train.yaml": {
        "stage": "PT",
        "model_name_or_path": "llama",
        "continue_training": False,
        "train_dataset_type": "erniekit",
        "train_dataset_path": "verses.jsonl",
        "train_dataset_prob": "1.0",
        "eval_dataset_path": "verses.jsonl",
        "max_seq_len": 128,
        "_attn_implementation": "eager",
        "device": "cpu",
        "do_train": True,
        "output_dir": "out",
        "report_to": "none",
        "max_steps": steps,
        "learning_rate": 0.001,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 1,
        "logging_steps": 10,
        # A CPU still computes in float32 then.
        "fp16_opt_level": "O1",
        "compute_type": "bf16",
    },
}
for name, content in files.items():
    Path(name).write_text(json.dumps(content))
