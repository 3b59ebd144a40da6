"""Fine-tunes a language model with LoRA and the stock Trainer, on two workers.

pip install transformers peft accelerate
python examples/finetune_lora.py [MODEL [OUTPUT_FOLDER]]
"""

import sys

import peft
import transformers as hf

from rpcbackends import rpc
from rpcbackends.nn import place

TEXTS = [
    "A placed model keeps its modules on the driver, and its tensors on workers.",
    "A gradient stays on the worker that computed it, beside its parameter.",
]


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", output="lora-output"):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(TEXTS).input_ids]
    settings = {"max_steps": 30, "learning_rate": 3e-3, "logging_steps": 5}
    arguments = hf.TrainingArguments(output, use_cpu=True, **settings)
    collate = hf.DataCollatorForSeq2Seq(tokenizer)

    with rpc.spawn(2) as pool:
        place(model, {"base_model.model.model.layers.*": pool.workers})
        hf.Trainer(model, arguments, collate, rows).train()
        model.save_pretrained(output)
        prompt = tokenizer("A placed model", return_tensors="pt")
        print(tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=14)[0]))


if __name__ == "__main__":
    main(*sys.argv[1:])
