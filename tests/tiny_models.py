"""What a language model needs beside its weights, with nothing to download."""


def save_byte_tokenizer(folder):
    """Save a tokenizer of single bytes, whose token 0 ends a text. Return its size."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: id for id, token in enumerate(["<|endoftext|>", *alphabet])}
    tokenizer = transformers.GPT2Tokenizer(vocabulary, [], pad_token="<|endoftext|>")
    tokenizer.save_pretrained(folder)
    return len(vocabulary)
