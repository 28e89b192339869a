"""CLAM-MB trained the plain way: one bag per step, read from disk, with stock layers and stock Adam."""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot


class PlainClam(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(width, 512), nn.ReLU(), nn.Dropout(0.25))
        self.content = nn.Sequential(nn.Linear(512, 256), nn.Tanh(), nn.Dropout(0.25))
        self.gate = nn.Sequential(nn.Linear(512, 256), nn.Sigmoid(), nn.Dropout(0.25))
        self.score = nn.Linear(256, classes)
        self.of_slide = nn.ModuleList(nn.Linear(512, 1) for _ in range(classes))
        self.of_patch = nn.ModuleList(nn.Linear(512, 2) for _ in range(classes))
        for layer in (one for one in self.modules() if isinstance(one, nn.Linear)):
            nn.init.xavier_normal_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, bag):
        patches = self.embed(bag)
        attention = self.score(self.content(patches) * self.gate(patches)).T.softmax(dim=1)
        pooled = attention @ patches
        return torch.cat([layer(own) for layer, own in zip(self.of_slide, pooled, strict=True)]), patches, attention

    def loss(self, bag, label):
        logits, patches, attention = self(bag)
        slide_loss, count, terms = cross_entropy(logits, torch.tensor(label)), min(8, len(bag) // 2), []
        for own, layer in enumerate(self.of_patch if count else ()):
            rows, targets = attention[own].topk(count).indices, [int(own == label)] * count
            if own == label:
                rows, targets = torch.cat([rows, (-attention[own]).topk(count).indices]), targets + [0] * count
            targets = torch.tensor(targets)
            terms.append(cross_entropy(layer(patches[rows]) + 1 - one_hot(targets, 2), targets))
        return 0.7 * slide_loss + 0.3 * sum(terms) / len(terms) if terms else slide_loss


def step(model, optimiser, path, label):
    (loss := model.loss(torch.load(path), label)).backward()
    optimiser.step()
    optimiser.zero_grad()
    return loss.item()


@torch.no_grad()
def logits_of(model, bags):
    return torch.stack([model.eval()(torch.load(path))[0] for path, _ in bags])


def train_fold(train, val, *, epochs):
    """Take (path, label) pairs, and return the model of the epoch that validates best."""
    labels, rng = [label for _, label in train], np.random.default_rng(0)
    weights = 1 / np.bincount(labels)[labels]
    model = PlainClam(torch.load(train[0][0]).shape[1], max(labels) + 1)
    optimiser, best = torch.optim.Adam(model.parameters(), lr=2e-4, weight_decay=1e-5), np.inf
    for _ in range(epochs):
        model.train()
        for index in rng.choice(len(train), len(train), p=weights / weights.sum()):
            step(model, optimiser, *train[index])
        if (loss := cross_entropy(logits_of(model, val), torch.tensor([label for _, label in val]))) <= best:
            best, kept = loss, {name: value.clone() for name, value in model.state_dict().items()}
    model.load_state_dict(kept)
    return model
