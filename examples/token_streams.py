"""Streams a language model's tokens to three callers at once, one of whom cancels.

pip install transformers; python examples/token_streams.py [MODEL]
"""

import asyncio
import sys

import torch

from rpcbackends import rpc

MOST_TOKENS = 24


class Writer:
    def __init__(self, name):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name).eval()

    async def write(self, prompt):
        tokens = self.tokenizer(prompt, return_tensors="pt").input_ids
        cache, count = None, 0
        try:
            while count < MOST_TOKENS:
                with torch.no_grad():
                    output = self.model(tokens, past_key_values=cache)
                tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
                count += 1
                yield self.tokenizer.decode(tokens[0])
                await asyncio.sleep(0)  # the other callers' turn
        finally:
            ending = "cancelled" if rpc.cancelled() else "finished"
            print(f"{ending} {prompt!r} after {count} tokens")


async def read(writer, prompt, patience=None):
    pieces = []
    # No timeout, since the first token waits for the model's download.
    with writer.write.options(timeout=0).stream(prompt) as stream:
        async for piece in stream:
            pieces.append(piece)
            if len(pieces) == patience:
                break  # closing the stream stops the model's work on it
    print(f"{len(pieces)} tokens: {prompt + ''.join(pieces)!r}")


async def main(name="distilbert/distilgpt2"):
    with rpc.spawn(1) as pool:
        (writer,) = pool.actors(Writer, args=(name,), concurrency=8)
        await asyncio.gather(
            read(writer, "The capital of France is"),
            read(writer, "Once upon a time"),
            read(writer, "A remote call is", patience=3),
        )


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
