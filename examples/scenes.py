"""A slow training loop to try `profile` on: each batch has about a hundred small tensors.

python -m torchferry profile examples/scenes.py
"""

import torch

import torchferry as ferry

if not torch.accelerator.is_available():
    ferry.sim.enable()
device = torch.device(torch.accelerator.current_accelerator() or "cpu")


def scene(objects: int) -> dict[str, torch.Tensor]:
    return {"image": torch.rand(3, 64, 64), "boxes": torch.rand(objects, 4), "labels": torch.arange(objects)}


def train() -> None:
    scenes = [scene(1 + index % 7) for index in range(32)] * 30
    loader = torch.utils.data.DataLoader(scenes, batch_size=32, num_workers=2, collate_fn=list)  # type: ignore[arg-type, var-annotated]
    model = torch.nn.Linear(3 * 64 * 64, 4).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for batch in loader:
        moved = [{name: tensor.to(device) for name, tensor in one.items()} for one in batch]
        images = torch.stack([one["image"] for one in moved])
        targets = torch.stack([one["boxes"][0] for one in moved])
        loss = torch.nn.functional.mse_loss(model(images.flatten(1)), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"The last loss was {loss.item():.6f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    train()
