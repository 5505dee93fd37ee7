"""A whole training of CAEM, which library.md explains: python train_caem.py TRAIN.npz VAL.npz FOLDER [SEED]"""

import pathlib
import sys

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

from caem_jax import CAEM, caem_loss, pool_clips, top_moments

MODEL = CAEM(hidden=64, layers=2, heads=4, feed_forward=128, head_hidden=64, embedding=32, dropout=0.2)


def step(model, optimizer, variables, state, key, batch, probability):
    def loss(variables):
        return caem_loss(model, variables, key, **batch, center=True, probability=probability)

    gradients, terms = jax.grad(loss, has_aux=True)(variables)
    updates, state = optimizer.update(gradients, state, variables)
    return optax.apply_updates(variables, updates), state, terms


def inputs_of(batch):
    return pool_clips(batch["features"], batch["rows"], center=True), batch["words"], batch["word_counts"]


@jax.jit(static_argnums=0)
def ious(model, variables, batch):
    """The overlap of each query's best answer with its true moment."""
    start, end = top_moments(model.apply(variables, *inputs_of(batch)), k=1).spans[:, 0].T
    first, last = batch["moments"].T
    overlap = jax.numpy.minimum(end, last) - jax.numpy.maximum(start, first)
    return overlap.clip(0) / (jax.numpy.maximum(end, last) - jax.numpy.minimum(start, first))


def take(data, examples):
    return {name: array[examples] for name, array in data.items()}


def train(model, data, val, folder, seed=0, epochs=20, batch_size=64, probability=0.5):
    """Returns the variables with the best mean IoU on `val`, which Orbax also keeps in `folder`."""
    count = len(data["rows"])
    steps = count // batch_size
    schedule = optax.warmup_cosine_decay_schedule(3e-3 / steps, 3e-3, steps, epochs * steps)
    optimizer = optax.adamw(schedule, weight_decay=0.01)
    compiled_step = jax.jit(step, static_argnums=(0, 1))
    for_weights, for_order, for_steps = jax.random.split(jax.random.key(seed), 3)
    variables = jax.jit(lambda batch: model.init(for_weights, *inputs_of(batch)))(take(data, [0]))
    state = optimizer.init(variables)
    options = ocp.CheckpointManagerOptions(max_to_keep=1, best_fn=lambda scores: scores["mIoU"])
    with ocp.CheckpointManager(pathlib.Path(folder).resolve(), options=options) as checkpoints:
        if checkpoints.all_steps():
            sys.exit(f"{folder} holds another training. Give a new folder.")
        for epoch in range(epochs):
            order = np.asarray(jax.random.permutation(jax.random.fold_in(for_order, epoch), count))
            for number, examples in enumerate(order[: steps * batch_size].reshape(steps, batch_size)):
                key = jax.random.fold_in(for_steps, epoch * steps + number)
                batch = take(data, examples)
                variables, state, terms = compiled_step(model, optimizer, variables, state, key, batch, probability)
            score = 100 * float(np.nan_to_num(ious(model, variables, val)).mean())
            print(f"epoch {epoch + 1}: L_ms {terms['score']:.4f}, mIoU on val {score:.1f}")
            checkpoints.save(epoch + 1, args=ocp.args.StandardSave(variables), metrics={"mIoU": score})
        checkpoints.wait_until_finished()
        return checkpoints.restore(checkpoints.best_step(), args=ocp.args.StandardRestore(variables))


if __name__ == "__main__":
    data, val = (dict(np.load(path)) for path in sys.argv[1:3])
    model = MODEL.copy(word_classes=int(data["word_ids"].max()) + 1)
    train(model, data, val, sys.argv[3], seed=int(sys.argv[4]) if sys.argv[4:] else 0)
