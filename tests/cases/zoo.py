"""Six unedited transformers models, tiny and in float64, each with a training step.

Batches have 8 examples, ragged padding and ignored labels. Dropout is on.
"""

import functools

import torch
import transformers as hf

import fntrainer as ft
from fntrainer._jit.lowered import Lowered

BATCH, LENGTH, VOCABULARY, WIDTH, CLASSES = 8, 12, 48, 16, 6
_LENGTHS = [12, 3, 9, 12, 5, 2, 11, 7]


def _text(length=LENGTH):
    mask = torch.arange(length) < torch.tensor(_LENGTHS).clamp(max=length)[:, None]
    tokens = torch.randint(1, VOCABULARY, (BATCH, length)) * mask
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def _images(size):
    labels = torch.randint(CLASSES, (BATCH,))
    labels[2] = -100
    return {
        "pixel_values": torch.randn(BATCH, 3, size, size, dtype=torch.float64),
        "labels": labels,
    }


def _llama():
    config = hf.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        attention_dropout=0.1,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config), _text()


def _gpt2():
    config = hf.GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=LENGTH,
        n_embd=WIDTH,
        n_layer=4,
        n_head=4,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    return hf.GPT2LMHeadModel(config), _text()


def _bert():
    config = hf.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=LENGTH,
    )
    batch = _text()
    batch["labels"][torch.rand(BATCH, LENGTH) < 0.4] = -100
    return hf.BertForMaskedLM(config), batch


def _t5():
    config = hf.T5Config(
        vocab_size=VOCABULARY,
        d_model=WIDTH,
        d_kv=4,
        d_ff=2 * WIDTH,
        num_layers=2,
        num_decoder_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
        use_cache=False,
    )
    return hf.T5ForConditionalGeneration(config), _text() | {"labels": _text(6)["labels"]}


def _vit():
    config = hf.ViTConfig(
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=4,
        num_attention_heads=4,
        image_size=8,
        patch_size=4,
        hidden_dropout_prob=0.1,
        num_labels=CLASSES,
    )
    return hf.ViTForImageClassification(config), _images(8)


def _resnet():
    config = hf.ResNetConfig(
        embedding_size=8,
        hidden_sizes=[8, 16],
        depths=[2, 2],
        layer_type="basic",
        num_labels=CLASSES,
    )
    return hf.ResNetForImageClassification(config), _images(16)


_BUILDERS = {
    "llama": _llama,
    "gpt2": _gpt2,
    "bert": _bert,
    "t5": _t5,
    "vit": _vit,
    "resnet": _resnet,
}
NAMES = tuple(_BUILDERS)

# Llama and T5 normalise, and Llama and GPT-2 take their loss, in float32 whatever their dtype.
TOLERANCE = dict.fromkeys(NAMES, 1e-11) | dict.fromkeys(("llama", "gpt2", "t5"), 2e-6)


def module_and_batch(name):
    """The module in training mode, and the keyword arguments for which it returns `.loss`."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module, batch = _BUILDERS[name]()
    return module.double().train(), batch


def build(name):
    """`(step, args)`: `step(params, buffers, batch, key)` returns `(loss, grads, new_buffers)`."""
    module, batch = module_and_batch(name)
    model = ft.from_module(module)

    def loss(params, buffers, batch):
        output, buffers = model.apply_mutable(params, buffers, **batch)
        return output.loss, buffers

    def step(params, buffers, batch, key):
        with ft.random.seeded(key):
            (value, buffers), grads = ft.value_and_grad(loss, has_aux=True)(params, buffers, batch)
        return value, grads, buffers

    return step, (model.params, model.buffers, batch, ft.random.key(0))


@functools.cache
def shared(name):
    """`(args, expected, lower)`, where `lower(*transforms, mesh=mesh)` reuses one trace."""
    step, args = build(name)
    jitted = ft.jit(step, mesh=ft.Mesh("cpu"))
    traced = jitted.trace(*args)

    def lower(*transforms, mesh):
        return Lowered(traced, transforms, mesh, "eager", jitted._binder)

    return args, step(*args), lower
