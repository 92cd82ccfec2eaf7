"""Trains a classifier whose hidden layer is one jitted function, with no backward pass written."""

import numpy as np
import torch

import gemmc

POINTS, WIDTH, HIDDEN, CLASSES, STEPS = 16, 16, 32, 8, 5


@gemmc.jit
def snake(x, w, bias, frequency):
    """A periodic activation with a learnt frequency for each unit, which no library fuses."""
    y = x @ w.T + bias
    return (y + gemmc.sin(frequency * y) ** 2 / frequency).astype("bf16")


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = torch.nn.Linear(WIDTH, HIDDEN)
        self.frequency = torch.nn.Parameter(torch.ones(HIDDEN))
        self.head = torch.nn.Linear(HIDDEN, CLASSES, bias=False)

    def forward(self, x, labels):
        h = snake(x, self.hidden.weight, self.hidden.bias, self.frequency)
        return gemmc.nn.linear_cross_entropy(h, self.head.weight, labels)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(POINTS, WIDTH, device=device)
labels = x[:, :CLASSES].argmax(1)
model = Classifier().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)


def backpropagate():
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16):
        loss = model(x, labels)
    loss.backward()
    return loss.item()


losses = []
for step in range(STEPS):
    losses.append(backpropagate())
    optimizer.step()
    print(f"step {step}: loss {losses[-1]:.3f}")
assert backpropagate() < losses[0] / 2


def loss_in_numpy(frequency):
    y = x @ w.T + bias
    logits = (y + np.sin(frequency * y) ** 2 / frequency) @ head.T
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[range(POINTS), labels.tolist()])


tensors = x, *model.parameters(), model.frequency.grad
x, frequency, w, bias, head, found = (each.detach().double().cpu().numpy() for each in tensors)
nudges = np.eye(HIDDEN) * 1e-6
slopes = [(loss_in_numpy(frequency + e) - loss_in_numpy(frequency - e)) / 2e-6 for e in nudges]
assert np.linalg.norm(found - slopes) < 2**-5 * np.linalg.norm(slopes)
print("the frequencies' gradient matches NumPy's finite differences")
