"""A real tiny model whose weights are set so that it gives one of a few replies at random, whatever it is asked."""

import torch

from tests import tiny


def parrot(kind, folder, replies):
    """Its layers add nothing, so the next token depends on the last alone. Each reply is a token, and then it stops."""
    _, processor = tiny.build(kind)
    tokenizer = getattr(processor, "tokenizer", processor)
    tokenizer.add_tokens(replies)
    model, _ = tiny.build(kind, text={"vocab_size": len(tokenizer), "tie_word_embeddings": False})
    reply_ids = tokenizer.convert_tokens_to_ids(replies)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                weight.zero_()
        embedding, head = model.get_input_embeddings().weight.zero_(), model.get_output_embeddings().weight.zero_()
        embedding[:, 0] = 1
        embedding[reply_ids, 0], embedding[reply_ids, 1] = 0, 1
        head[reply_ids, 0] = head[tokenizer.eos_token_id, 1] = 2
    model.save_pretrained(folder / "parrot")
    processor.save_pretrained(folder / "parrot")
    return str(folder / "parrot")
