"""The largest micro-batch of a run, and the memory that its forward and backward passes take.

The counts follow packing/ and TRL's fused output layer. `python -m benchmarks.plan_accuracy` compares them with
measured peaks.
"""

from dataclasses import dataclass
from math import ceil, gcd

from vlm_grpo.planning.model import Stack
from vlm_grpo.planning.run import Run

TILE_TOKENS, TILE_VOCABULARY = 4096, 32768  # the output layer computes its logits in tiles of this size
DELTA_CHUNK = 64  # the delta rule keeps one state for each chunk of this many tokens
CPU_TILE_COPIES = 7  # float32 temporaries of a tile, where there is no fused kernel


@dataclass(frozen=True)
class BatchSize:
    prompts: int  # copies of a prompt that it computes
    completions: int
    completion_tokens: int
    tokens: int


def largest_batch(run: Run, budget: int | None) -> BatchSize:
    """The one that takes the most memory: with a token budget, that is mostly prompts or mostly completions."""
    prompt, completion, group = run.lengths.prompt, run.lengths.completion, run.args.num_generations
    if budget is None or not run.packed:
        rows = run.copies * run.args.per_device_train_batch_size
        if budget is not None:
            rows = min(max(1, budget // (prompt + completion)), run.copies * run.groups_per_update * group)
        prompts = ceil((rows + group - gcd(rows, group)) / group) if run.packed else rows  # rows may start mid-group
        return BatchSize(prompts, rows, rows * completion, prompts * prompt + rows * completion)

    def filled(prompts: int) -> BatchSize:
        prompts = min(max(1, prompts), run.copies * run.groups_per_update)
        written = min(prompts * group * completion, max(budget - prompts * prompt, completion if prompts == 1 else 1))
        return BatchSize(prompts, min(prompts * group, written), written, prompts * prompt + written)

    most, whole_groups = budget // (prompt + 1), budget // (prompt + group * completion)
    batches = [filled(prompts) for prompts in (whole_groups, min(whole_groups + 1, most), most)]
    return max(batches, key=lambda batch: activation_bytes(run, batch))


def update_tokens(run: Run) -> int:
    """The most tokens that a rank has in one update."""
    lengths, group = run.lengths, run.args.num_generations
    prompts = 1 if run.packed else group
    return run.copies * run.groups_per_update * (prompts * lengths.prompt + group * lengths.completion)


def activation_bytes(run: Run, batch: BatchSize) -> float:
    """How far a pass rises above the weights, the gradients, the optimiser and the reference, at its worst moment."""
    model, text, tokens = run.model, run.model.text, batch.tokens
    weight, compute = run.weight_bytes, run.compute_bytes
    patches = _patches(run, batch.prompts, batch.completion_tokens)
    tower_kept, tower_layer = _tower(run, patches)
    kept = tokens * _kept_per_token(run, text) + tower_kept
    layer = tokens * _layer_per_token(run, text)
    if text.delta_nets:  # each completion's first state and last state, and their gradients
        layer += batch.completions * text.delta_nets.state * 4 * 4
    head = model.head * weight * model.trains_head
    # In an update of one micro-batch, gradients appear as the activations go. DeepSpeed sets their memory aside.
    alone = run.deepspeed is None and batch.tokens >= update_tokens(run)
    unborn = model.trainable * run.trainable_bytes if alone else 0
    # Autocast holds a 16-bit copy of each trainable float32 weight until the forward pass ends.
    casts = model.trainable * compute if run.trainable_bytes > compute else 0
    # A tied output layer's gradient waits for the embedding's.
    waiting = head if model.tied or alone else 0
    moments = [
        kept + casts - unborn + max(layer / 2, _output_layer(run, batch, backward=False)),
        kept - unborn + _output_layer(run, batch, backward=True),
        kept - unborn + waiting + layer + text.parameters * weight * (not model.adapter),
        tower_kept + (head if model.tied else 0) + max(tower_layer, layer + tokens * text.width * weight),
        head * (2 if model.tied else 1) - (head if alone else 0),
    ]
    # The pixels of this rollout and of the next wait on the host, which on a CPU is the same memory.
    groups = 0 if run.on_gpu else 2 * run.groups_per_rollout
    waiting_patches = _patches(run, groups, groups * run.args.num_generations * run.lengths.completion)
    return max(moments) + waiting_patches * model.pixels_per_patch * 4


def _patches(run: Run, prompts: int, completion_tokens: int) -> int:
    return (prompts * run.lengths.images + completion_tokens * run.tool_images) * run.model.patches_per_token


def _kept_per_token(run: Run, stack: Stack) -> float:
    """What the layers hold from the forward pass for the backward pass."""
    recomputed = ceil(stack.depth * run.checkpointed_share) - (run.spared_layers if stack is run.model.text else 0)
    attending = 1 - (stack.delta_nets.layers / stack.depth if stack.delta_nets else 0)
    # packing/hooks.py keeps attention outputs for as many layers as its leaner MLP pays for.
    attended = min(recomputed * attending, 2 * stack.inner // stack.queries) if _is_lean(run, stack) else 0
    mixer = attending * _attention(run, stack) + (1 - attending) * _delta_net(run, stack)
    checkpoints = (recomputed + 1) * stack.width * run.weight_bytes + attended * stack.queries * run.compute_bytes
    return checkpoints + (stack.depth - recomputed) * (_norms_and_mlp(run, stack) + mixer)


def _layer_per_token(run: Run, stack: Stack) -> float:
    """The largest layer in its backward pass, which adds gradients to what is saved. An adapter adds a sum."""
    more = 2 if stack.gated and not _is_lean(run, stack) else 1
    gradients = (more + bool(run.model.adapter)) * stack.inner * run.compute_bytes + stack.width * run.weight_bytes
    return _norms_and_mlp(run, stack) + max(_attention(run, stack), _delta_net(run, stack)) + gradients


def _is_lean(run: Run, stack: Stack) -> bool:
    return run.packed and stack is run.model.text and stack.lean


# ---- what autograd saves for one token in one layer


def _norms_and_mlp(run: Run, stack: Stack) -> float:
    """Experts also hold a copy of the token on its way into each of them, and two on its way out."""
    inner = (4 if stack.gated and not _is_lean(run, stack) else 3) * stack.inner
    norm = 4 + (1 if run.on_gpu and run.packed and stack is run.model.text else 2) * run.weight_bytes  # fused, or not
    return stack.norms * stack.width * norm + (inner + 3 * stack.routed * stack.width) * run.compute_bytes


def _attention(run: Run, stack: Stack) -> float:
    return 2 * (stack.queries + stack.keys) * run.compute_bytes


def _delta_net(run: Run, stack: Stack) -> float:
    """The convolution, the gated norm and the rule. In PyTorch the rule keeps each of its steps, in float32."""
    if (nets := stack.delta_nets) is None:
        return 0
    key, value, states = nets.key_size, nets.value_size, nets.key_size * nets.value_size / DELTA_CHUNK
    around = 3 * nets.projected * run.compute_bytes + nets.heads * value * (4 * 4 + run.compute_bytes)
    if run.has_delta_kernel and run.compute_bytes == 2:  # with the buffers of its backward pass
        return around + nets.heads * (8 * key + 5 * value + DELTA_CHUNK + 2 * states) * 2
    return around + nets.heads * (11 * key + 5 * value + 5 * DELTA_CHUNK + states) * 4


# ---- the two ends of the model


def _tower(run: Run, patches: int) -> tuple[float, float]:
    """What the vision encoder holds for the backward pass, and one layer's peak. A frozen one runs beforehand."""
    vision = run.model.vision
    if vision is None or not run.model.trainable_tower:
        return 0, 0
    pixels = run.model.pixels_per_patch * (4 + (run.compute_bytes if run.compute_bytes < 4 else 0))
    projector = 3 * vision.width * run.compute_bytes
    kept = _kept_per_token(run, vision) + pixels + projector
    return patches * kept, patches * _layer_per_token(run, vision)


def _output_layer(run: Run, batch: BatchSize, backward: bool) -> float:
    """Its backward pass sums the gradients of its weight and of its input in float32, then casts them."""
    model, width = run.model, run.model.text.width
    scored = batch.completion_tokens if run.packed or run.on_gpu else batch.tokens
    tile = min(scored, TILE_TOKENS) * min(model.vocabulary, TILE_VOCABULARY)
    work = tile * (run.compute_bytes + (0 if run.on_gpu else 4 * CPU_TILE_COPIES))
    work += scored * width * (4 + 3 * run.weight_bytes)  # the last norm's tensors, and the layer's input
    if not backward:
        return work
    summed = 4 + (run.weight_bytes if run.weight_bytes < 4 else 0)
    return work + (model.head * model.trains_head + scored * width) * summed
