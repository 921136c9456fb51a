"""Trains the network of `analyzers.lungs.dense_lung`, and writes its weights into that package.

Each example is a lobe map that is deformed, and from which random lesions are cut. The network learns to
restore the lesions, and not what a large heart, a raised diaphragm or the vessels of a hilum take away.
"""

from collections import deque
from pathlib import Path
from random import choice, gauss, random, seed, uniform

import torch
import typer
from rich.progress import track
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, grid_sample, interpolate, pad

from analyzers.geometry import Box
from analyzers.lungs.dense_lung import NETWORK_SHAPE_ZYX, NETWORK_VOXEL_MM, WEIGHTS, CompletionNetwork
from tools.lobes.maps import CREDIT, MAP_VOXEL_MM, read_map, split_maps

Z, Y, X = torch.meshgrid(
    [(torch.arange(count) - (count - 1) / 2) * NETWORK_VOXEL_MM for count in NETWORK_SHAPE_ZYX], indexing="ij"
)
AXES_MM = Z[:, :1, :1], Y[:1, :, :1], X[:1, :1]  # these broadcast to the network's grid
STORED_VOXEL_MM = 2 * MAP_VOXEL_MM
BATCH = 3
DICE_OFFSET_VOXELS = 300  # 65 mL; defines the loss of a lung without a lesion


def noise(size_mm: float, channels: int = 1) -> Tensor:
    knots = torch.randn(1, channels, *(round(n * NETWORK_VOXEL_MM / size_mm) + 1 for n in NETWORK_SHAPE_ZYX))
    return interpolate(knots, NETWORK_SHAPE_ZYX, mode="trilinear")[0].squeeze(0)


def inside(depth_mm: Tensor) -> Tensor:
    """Return the share of each voxel that lies inside a surface, from its depth below that surface."""
    return (depth_mm / NETWORK_VOXEL_MM + 0.5).clamp(0, 1)


def distance_mm(centre_zyx_mm: list[float], stretch: float = 0) -> Tensor:
    z, y, x = (
        ((axis - at) * uniform(1 - stretch, 1 + stretch)) ** 2
        for axis, at in zip(AXES_MM, centre_zyx_mm, strict=True)
    )
    return (z + y + x).sqrt()


def point_in(share: Tensor) -> list[float]:
    voxels = (share[::2, ::2, ::2] > 0.5 * share[::2, ::2, ::2].max() - 1e-6).nonzero()
    z, y, x = 2 * voxels[int(random() * len(voxels))]
    return [float(axis[z, y, x]) for axis in (Z, Y, X)]


def deformed(lobes: Tensor) -> Tensor:
    """Return the share of each voxel that lies in the right lung, the left lung and one random lobe."""
    shares = torch.stack(
        [(lobes > 0) & (lobes < 4), lobes > 3, lobes == choice([1, 2, 3, 3, 4, 5, 5])]
    ).byte()
    for axis, count in enumerate(lobes.shape, 1):  # the sum over one voxel of the network's grid
        shares = shares.narrow(axis, 0, count - 1) + shares.narrow(axis, 1, count - 1)
    z, y, x = Z + gauss(0, 3), Y + gauss(0, 3), X + gauss(0, 3)
    turn, tilt, lean = gauss(0, 0.07), gauss(0, 0.05), gauss(0, 0.04)
    z, y, x = z + tilt * y + lean * x, y - tilt * z + turn * x, x - turn * y - lean * z
    z, y, x = torch.stack([z * uniform(0.85, 1.25), y * uniform(0.9, 1.12), x * uniform(0.92, 1.1)]) + (
        uniform(0, 5) * noise(90, 3)
    )
    side = choice([-1, 1])
    if random() < 0.25:  # a raised hemidiaphragm and a shifted mediastinum, as after a lobectomy
        z = z - uniform(0, 0.5) * (80 - z).clamp(min=0) * (side * x / 15).sigmoid()
        x = x - side * uniform(0, 25) * (1 - (x / 130) ** 2).clamp(min=0) * (-y / 30 + 1).sigmoid()
    if random() < 0.2:  # a large heart
        x = x - uniform(0, 0.4) * (x - 15) * torch.exp(-((distance_mm([-45, -35, 15]) / 95) ** 2))
    points = [mm * 2 / (STORED_VOXEL_MM * n) for mm, n in zip((x, y, z), shares.shape[:0:-1], strict=True)]
    return grid_sample(shares[None].float(), torch.stack(points, -1)[None], align_corners=False)[0] / 8


def lesion(lung: Tensor, lobe: Tensor) -> Tensor:
    """Return the share of each voxel that one random lesion covers."""
    ragged_mm = uniform(0, 9) * noise(uniform(12, 40))
    kind = choice(["mass", "mass", "mass", "mass", "layer", "layer", "layer", "lobe", "wedge", "patches"])
    if kind == "lobe":
        return lobe
    if kind == "wedge":
        return lobe * inside(uniform(35, 90) - distance_mm(point_in(lobe * lung), 0.3) + ragged_mm)
    if kind == "layer":  # usually at the back, where a supine patient's lung collapses and fluid collects
        z, y, x = AXES_MM
        along_y = 1 if random() < 0.8 else gauss(0, 1)
        along_z, along_x = gauss(-0.25, 0.3), gauss(0, 0.2)
        depth_mm = (along_z * z + along_y * y + along_x * x) / (along_z**2 + along_y**2 + along_x**2) ** 0.5
        depth_mm = depth_mm + uniform(0, 0.004) * (x - point_in(lung)[2]) ** 2
        deepest_mm = depth_mm[lung >= lung.max() / 2].max()
        return inside(depth_mm - deepest_mm + uniform(18, 70) + ragged_mm * choice([0, 1]))
    if kind == "patches":
        return inside(uniform(30, 80) - distance_mm(point_in(lung), 0.4) + 40 * noise(uniform(15, 35)) - 10)
    # A mass is centred on the pleura, where voxels are partly lung.
    return inside(uniform(22, 60) - distance_mm(point_in(lung * (1 - lung)), 0.35) + ragged_mm)


def make_example(lobes: Tensor) -> Tensor:
    """Return shares of each voxel, as (aerated and missing, right and left, z, y, x)."""
    shares = deformed(lobes)
    lungs, lobe = shares[:2], shares[2] / (shares[0] + shares[1]).clamp(min=1e-3)
    dense, fine = torch.zeros_like(lungs), noise(uniform(7, 12))
    for _ in range(choice([0, 1, 1, 1, 2, 2, 3])):
        sides = choice([[0], [1], [0], [1], [0, 1]])
        dense[sides] = torch.maximum(dense[sides], lesion(lungs[sides].sum(0), lobe))
    if random() < 0.4:  # islands of aerated lung within the lesions
        dense *= inside(8 * (uniform(0.2, 1.2) + fine))
    # The maps include the large vessels near each hilum, which the product's mask leaves out.
    z, y, x = (float((axis * lungs.sum(0)).sum() / lungs.sum()) for axis in AXES_MM)
    hila_mm = torch.minimum(*(distance_mm([z + 5, y, x + across], 0.2) for across in (-45, 45)))
    aerated = lungs * (1 - dense) * inside(8 * (hila_mm / uniform(8, 24) - 0.2 - fine.roll(5, 0)))
    example = torch.stack([aerated, lungs * dense])
    if random() < 0.06:  # a pneumonectomy
        example[:, choice([0, 1])] = 0
    if random() < 0.1:  # situs inversus
        example = example.flip(1, 4)
    return example.bfloat16()


def centred(example: Tensor) -> Tensor:
    """Centre an example on its aerated lung as the product does, give or take a voxel."""
    if not (aerated := (example[0].sum(0) > 0.3).numpy()).any():
        return example
    middles = [(span.start + span.stop) // 2 + choice([-1, 0, 1]) for span in Box.around(aerated)]
    z, y, x = (count // 2 - middle for count, middle in zip(NETWORK_SHAPE_ZYX, middles, strict=True))
    return pad(example, (x, -x, y, -y, z, -z))


def loss(logits: Tensor, aerated: Tensor, missing: Tensor) -> Tensor:
    """Cross-entropy, and a Dice loss for each lung so that a small lesion counts as much as a large one."""
    rest = 1.05 - aerated  # a little is added, so that the target is 0 in a fully aerated voxel
    found = logits.sigmoid() * rest
    overlap, total = (each.sum((2, 3, 4)) for each in (logits.sigmoid() * missing, found + missing))
    dice = (2 * overlap + DICE_OFFSET_VOXELS) / (total + DICE_OFFSET_VOXELS)
    return 30 * binary_cross_entropy_with_logits(logits, missing / rest, rest) + 1 - dice.mean()


def train(maps: list[Tensor], steps: int) -> CompletionNetwork:
    network = CompletionNetwork()
    network.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    assert network.head.bias is not None
    torch.nn.init.constant_(network.head.bias, -4)  # few voxels are missing lung
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm3d):
            layer.momentum = 0.01  # the batches are small, so their statistics are noisy
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=steps, pct_start=0.08)
    recent: deque[Tensor] = deque(maxlen=100)  # making an example costs more than learning from it
    for _ in track(range(steps), "Training"):
        recent.append(make_example(choice(maps)))
        aerated, missing = torch.stack([centred(choice(recent)) for _ in range(BATCH)], 1).float()
        with torch.autocast("cpu", torch.bfloat16):
            logits = network(aerated)
        optimizer.zero_grad()
        loss(logits.float(), aerated, missing).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 2)
        optimizer.step()
        schedule.step()
    return network


def main(data: Path, steps: int = 3200, out: Path = WEIGHTS) -> None:
    """Train the network from DATA, the folder that contains ct/lobes."""
    seed(0)
    torch.manual_seed(0)
    maps = [pad(torch.from_numpy(read_map(path)[::2, ::2, ::2]), [1] * 6) for path in split_maps(data)[0]]
    train(maps, steps).save(out, CREDIT)


if __name__ == "__main__":
    typer.run(main)
