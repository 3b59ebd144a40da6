"""Placed against local, over the architectures of transformers, Trainer and peft."""

import copy

import pytest
import torch

from rpcbackends.nn import place, placed_on
from tests.launching import run_python
from tests.placing.support import assert_same, gradients_of, sample, traffic
from tests.tiny_models import save_byte_tokenizer

TOKENS = torch.arange(3, 27).view(2, 12)
MASK = (torch.arange(12) >= torch.tensor([[0], [3]])).long()
TEXT = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDE = {**SIZES, "intermediate_size": 48}
DECODER = {**TEXT, **WIDE, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {**DECODER, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
IMAGES = {**WIDE, "image_size": 16, "patch_size": 4}
T5 = {**TEXT, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
T5["decoder_start_token_id"] = 0
BART = {**TEXT, "d_model": 32, "decoder_start_token_id": 1} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}

CAUSAL, MASKED, SEQUENCES = "CausalLM", "MaskedLM", "Seq2SeqLM"
VISION, SPEECH = "ImageClassification", "SpeechSeq2Seq"
ARCHITECTURES = {
    "llama": (CAUSAL, DECODER),
    "mistral": (CAUSAL, {**DECODER, "sliding_window": 4}),
    "qwen2": (CAUSAL, DECODER),
    "qwen3": (CAUSAL, DECODER),
    "gemma2": (CAUSAL, DECODER),
    "phi3": (CAUSAL, DECODER),
    "olmo2": (CAUSAL, DECODER),
    "gpt2": (CAUSAL, {**TEXT, **SIZES}),
    "gpt_neox": (CAUSAL, {**TEXT, **WIDE}),
    "gptj": (CAUSAL, {**TEXT, **SIZES, "rotary_dim": 4}),
    "opt": (CAUSAL, {**TEXT, **SIZES, "ffn_dim": 48, "word_embed_proj_dim": 32}),
    "bloom": (CAUSAL, {**TEXT, **SIZES}),
    "falcon": (CAUSAL, {**TEXT, **SIZES}),
    "mixtral": (CAUSAL, {**DECODER, "num_local_experts": 4}),
    "qwen3_moe": (CAUSAL, {**EXPERTS, "num_experts": 4}),
    "olmoe": (CAUSAL, {**DECODER, "num_experts": 4, "num_experts_per_tok": 2}),
    "mamba": (CAUSAL, {**TEXT, **SIZES, "state_size": 4}),
    "falcon_mamba": (CAUSAL, {**TEXT, **SIZES, "state_size": 4}),
    "mamba2": (
        CAUSAL,
        {**TEXT, **SIZES, "state_size": 4, "num_heads": 8, "head_dim": 8}
        | {"n_groups": 1, "chunk_size": 8},
    ),
    "bert": (MASKED, {**TEXT, **WIDE}),
    "roberta": (MASKED, {**TEXT, **WIDE}),
    "distilbert": (MASKED, {**TEXT, **SIZES, "hidden_dim": 48}),
    "deberta-v2": (MASKED, {**TEXT, **WIDE}),
    "t5": (SEQUENCES, T5),
    "bart": (SEQUENCES, BART),
    "pegasus": (SEQUENCES, BART),
    "whisper": (
        SPEECH,
        {**BART, "num_mel_bins": 8, "max_source_positions": 8}
        | {"begin_suppress_tokens": None},
    ),
    "vit": (VISION, IMAGES),
    "dinov2": (VISION, IMAGES),
    "resnet": (VISION, {**STAGES, "embedding_size": 8}),
    "convnext": (VISION, {**STAGES, "num_stages": 2}),
    "swin": (
        VISION,
        {"image_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 2}
        | {"depths": [2, 1], "num_heads": [2, 2]},
    ),
}


def build(name="llama", **changes):
    import transformers

    task, settings = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(name, **settings | changes)
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()


def spread(model, workers, rest=None):
    """Place each outermost list of layers, and all else on `rest`."""
    lists = []
    for name, module in model.named_modules():
        if type(module) is torch.nn.ModuleList and not name.startswith(tuple(lists)):
            lists.append(name)
    return place(model, {"": rest} | {f"{name}.*": workers for name in lists})


def inputs_for(task):
    if task == VISION:
        return {"pixel_values": torch.randn(2, 3, 16, 16)}, torch.tensor([0, 1])
    if task == SPEECH:
        return {"input_features": torch.randn(2, 8, 16)}, TOKENS
    return {"input_ids": TOKENS, "attention_mask": MASK}, TOKENS


@pytest.mark.parametrize("name", sample(ARCHITECTURES, 6))
def test_an_architecture(workers, name):
    local, task = build(name), ARCHITECTURES[name][0]
    inputs, labels = inputs_for(task)
    expected = local(**inputs, labels=labels, output_hidden_states=True)
    expected.loss.backward()
    for rest in None, workers[0]:
        model = spread(build(name), workers, rest)
        assert len(set(map(placed_on, model.parameters()))) > 1
        found = model(**inputs, labels=labels, output_hidden_states=True)
        found.loss.backward()
        for key in [key for key in expected if key.endswith(("logits", "states"))]:
            assert_same(found[key], expected[key])
        assert_same(gradients_of(model), gradients_of(local))
        for beams in (1, 2) if local.can_generate() else ():
            settings = {**inputs, "max_new_tokens": 5, "num_beams": beams}
            assert_same(model.generate(**settings), local.generate(**settings))


def test_the_cache_stays_on_the_workers(workers):
    model = spread(build(eos_token_id=None), workers)

    def cost_of_a_token(length):
        costs = []
        for count in 9, 1, 9:
            before = traffic()
            model.generate(torch.ones(1, length).long(), max_new_tokens=count)
            costs.append(traffic() - before)
        return (costs[2] - costs[1]) / 8

    assert cost_of_a_token(1000) < 1.5 * cost_of_a_token(10) < 30_000


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_in_inference_mode(workers, cache):
    settings = {"max_new_tokens": 5, "cache_implementation": cache}
    local, model = build(), spread(build(), workers, workers[1])
    with torch.inference_mode():
        found = model.generate(TOKENS, **settings)
        assert_same(found, local.generate(TOKENS, **settings))


def train(model, folder, resume=None):
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        learning_rate=1e-2,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        activation_checkpointing=True,
        use_cpu=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS] * 4
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=resume)
    return model.state_dict(), trainer.predict(rows).predictions


def test_trainer_trains_saves_and_resumes(workers, tmp_path):
    def tied():
        return build(tie_word_embeddings=True)

    expected = train(tied(), tmp_path / "local")
    assert_same(train(spread(tied(), workers, workers[0]), tmp_path), expected)
    resume = str(tmp_path / "checkpoint-2")
    assert_same(train(spread(tied(), workers), tmp_path / "next", resume), expected)


@pytest.mark.parametrize("is_placed_first", [True, False])
def test_lora_trains_saves_and_merges(workers, tmp_path, is_placed_first):
    import peft

    def adapt(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))

    local = adapt(build())
    if is_placed_first:
        model = adapt(spread(build(), workers))
    else:
        model = spread(adapt(build()), workers)
    assert_same(train(model, tmp_path), train(local, tmp_path / "local"))
    assert all(placed_on(p) for p in model.parameters() if p.requires_grad)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(build(), tmp_path)
    assert_same(loaded.state_dict(), local.state_dict())
    with model.disable_adapter():
        assert_same(model(TOKENS).logits, build()(TOKENS).logits)
    merged = model.merge_and_unload()
    assert_same(merged.state_dict(), local.merge_and_unload().state_dict())
    assert placed_on(merged.model.layers[0].mlp.up_proj.weight)


def test_a_meta_model_is_read_by_its_workers_and_saved_in_shards(workers, tmp_path):
    changes = {"tie_word_embeddings": True, "vocab_size": 8000}
    local = build(**changes)
    local.save_pretrained(tmp_path, max_shard_size="20kB")
    with torch.device("meta"):
        model = build(**changes)
    before = traffic()
    place(model, {"": workers[0], "model.layers.*": workers}, weights=tmp_path)
    assert traffic() - before < local.lm_head.weight.nbytes / 10
    assert_same(model(TOKENS).logits, local(TOKENS).logits)
    model.save_pretrained(tmp_path / "again", max_shard_size="20kB")
    loaded = type(local).from_pretrained(tmp_path / "again")
    assert_same(loaded.state_dict(), local.state_dict())


def test_embeddings_can_be_resized(workers):
    local = build(tie_word_embeddings=True)
    model = spread(copy.deepcopy(local), workers, workers[0])
    for each in local, model:
        torch.manual_seed(0)
        each.resize_token_embeddings(70, mean_resizing=False)
    assert_same(model(TOKENS).logits, local(TOKENS).logits)


def test_the_example(tmp_path):
    import transformers

    build(vocab_size=save_byte_tokenizer(tmp_path)).save_pretrained(tmp_path)
    output = run_python("examples/finetune_lora.py", tmp_path, tmp_path / "out")
    assert "A placed model" in output
    state = (tmp_path / "out").glob("checkpoint-*/trainer_state.json")
    history = transformers.TrainerState.load_from_json(next(state)).log_history
    assert history[-1]["loss"] < history[0]["loss"]
