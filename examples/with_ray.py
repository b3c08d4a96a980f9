"""Choose a learning rate for MNIST digits with Ray Tune, and then train with Ray Train.

The trials and workers on a node share one copy of the data. Every node needs the files at the same path.

python examples/with_ray.py t10k-images-idx3-ubyte.gz t10k-labels-idx1-ubyte.gz
"""

import argparse
import tempfile
from pathlib import Path

import ray.train.torch
import ray.tune
import torch
from torch import nn

import batchwell as bw

EPOCHS = 3
CHECKPOINT_STEPS = 20
FIELDS = (bw.Field("x", scale=1 / 255), bw.Field("y", torch.int64))


def trial(config):
    train, test = bw.load(config["source"], device="cpu").split(0.8, 0.2)
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
    for x, y in train.batches(128, FIELDS):
        train_step(model, optimizer, x, y)

    x, y = test.read(FIELDS)
    ray.tune.report({"accuracy": (model(x).argmax(1) == y).float().mean().item()})


def worker(config):
    stream = bw.load(config["source"], device="cpu").batches(64, FIELDS)
    model = ray.train.torch.prepare_model(make_model())
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"])

    stateful = {"model": model, "optimizer": optimizer, "stream": stream}
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            for name, each in stateful.items():
                each.load_state_dict(torch.load(f"{folder}/{name}.pt", map_location="cpu"))

    for _ in range(stream.state_dict()["epoch"], EPOCHS):
        for step, (x, y) in enumerate(stream, 1):
            train_step(model, optimizer, x, y)
            if step % CHECKPOINT_STEPS == 0:
                save(stateful)
    save(stateful)


def save(stateful):
    """Every rank must report, but rank 0's states resume them all."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if ray.train.get_context().get_world_rank() == 0:
            for name, each in stateful.items():
                torch.save(each.state_dict(), f"{folder}/{name}.pt")
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report({}, checkpoint)


def make_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 128), nn.ReLU(), nn.Linear(128, 10))
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def train_step(model, optimizer, x, y):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()


def main(images, labels, use_gpu=False):
    source = {"x": Path(images).absolute(), "y": Path(labels).absolute()}  # Ray changes the working directory

    tuner = ray.tune.Tuner(
        ray.tune.with_resources(trial, {"cpu": 1, "gpu": int(use_gpu)}),
        param_space={"source": source, "lr": ray.tune.grid_search([1e-5, 1e-3])},
    )
    best = tuner.fit().get_best_result("accuracy", "max")
    print(f"learning rate {best.config['lr']}: accuracy {best.metrics['accuracy']:.2%} after one epoch")

    trainer = ray.train.torch.TorchTrainer(
        worker,
        train_loop_config=best.config,
        scaling_config=ray.train.ScalingConfig(num_workers=2, use_gpu=use_gpu),
        run_config=ray.train.RunConfig(
            failure_config=ray.train.FailureConfig(max_failures=3),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
        ),
    )
    return trainer.fit().checkpoint


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images")
    parser.add_argument("labels")
    parser.add_argument("--use-gpu", action="store_true", help="give each trial and worker a GPU")
    print(f"saved in {main(**vars(parser.parse_args())).path}")
