"""Tasks as people write them. Each must train at every site, or be refused with the words in `refusal`."""

from typing import NamedTuple


class Case(NamedTuple):
    code: str
    settings: str = ""
    refusal: str | None = None
    slow: bool = False


# Each case's code follows this, and replaces what it likes. Every site has 97 examples: a last batch of one.
BASE = """
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

labels = torch.randint(3, (420,))
images = torch.randn(420, 1, 8, 8) + 2 * torch.randn(3, 1, 8, 8)[labels]
inputs, targets = images.flatten(1), labels

def wrap(inputs, targets): return TensorDataset(inputs, targets)
def model(): return nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 3))
def dataset(node): return wrap(inputs[node.index : 291 : 3], targets[node.index : 291 : 3])
def validation_dataset(): return wrap(inputs[291:356], targets[291:356])
def test_dataset(): return wrap(inputs[355:], targets[355:])
"""
LOCAL = '[privacy]\nmode = "local"\nepsilon = 8.0\n[training]\nepochs = 2\n'

CASES = {
    "torch.compile": Case(
        "def model(): return torch.compile(nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 3)))", slow=True
    ),
    "TorchScript": Case("def model(): return torch.jit.script(nn.Linear(64, 3))", refusal="return the plain module"),
    "TorchScript, no validation set": Case(
        "del validation_dataset\ndef model(): return torch.jit.script(nn.Linear(64, 3))"
    ),
    "a fixed batch size": Case(
        "def forward(model, batch): return model(batch[0].view(32, 64)), batch[1]",
        refusal="take the size from the batch",
    ),
    "parametrisations": Case("""
from torch.nn.utils.parametrizations import orthogonal, spectral_norm, weight_norm
inputs = images
def model():
    return nn.Sequential(
        weight_norm(nn.Conv2d(1, 4, 3)), nn.ReLU(), spectral_norm(nn.Conv2d(4, 4, 3)), nn.Flatten(),
        orthogonal(nn.Linear(64, 8)), nn.Linear(8, 3),
    )
"""),
    "pruning": Case("""
from torch.nn.utils import prune
def model():
    net = nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 3))
    prune.l1_unstructured(net[0], "weight", 0.5)
    return net
"""),
    "timm": Case(
        """
import timm
inputs = F.interpolate(images, 32)
def model(): return timm.create_model("test_resnet", in_chans=1, num_classes=3)
""",
        slow=True,
    ),
    "Hugging Face BERT": Case(
        """
from transformers import BertConfig, BertForSequenceClassification
inputs = torch.randint(10, (420, 6)) + 10 * labels[:, None]
def wrap(inputs, targets): return [{"input_ids": ids, "labels": label} for ids, label in zip(inputs, targets)]
def model():
    sizes = dict(vocab_size=30, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    return BertForSequenceClassification(BertConfig(num_labels=3, **sizes))
def forward(model, batch): return model(**batch).logits, batch["labels"]
def optimizer(parameters): return torch.optim.AdamW(parameters, 0.01)
""",
        slow=True,
    ),
    "Hugging Face ViT, no forward": Case(
        """
from transformers import ViTConfig, ViTForImageClassification
inputs = images
def model():
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    return ViTForImageClassification(ViTConfig(image_size=8, patch_size=4, num_channels=1, num_labels=3, **sizes))
""",
        slow=True,
    ),
    "argparse at import": Case("""
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=16)
args = parser.parse_args()
def model(): return nn.Sequential(nn.Linear(64, args.width), nn.ReLU(), nn.Linear(args.width, 3))
"""),
    "a stream, with BatchNorm": Case("""
class Rows(IterableDataset):
    def __init__(self, *columns): self.columns = columns
    def __iter__(self): return zip(*self.columns)
wrap = Rows
def model(): return nn.Sequential(nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
"""),
    "a generator": Case("def wrap(inputs, targets): yield from zip(inputs, targets)"),
    "3-D and 2-D convolutions": Case("""
inputs = images.view(-1, 1, 4, 4, 4)
def model():
    volume = nn.Sequential(nn.Conv3d(1, 2, 3, padding=1), nn.Flatten(1, 2))
    return nn.Sequential(volume, nn.Conv2d(8, 4, 3), nn.Flatten(), nn.Linear(16, 3))
"""),
    "an assertion on memory order": Case("""
inputs = images
class Net(nn.Sequential):
    def forward(self, images):
        features = self[1](self[0](images))
        assert features.is_contiguous()
        return self[2](features.view(len(images), -1))
def model(): return Net(nn.Conv2d(1, 2, 3), nn.Conv2d(2, 2, 3), nn.Linear(32, 3))
"""),
    "a fixed batch size, no validation set": Case("""
del validation_dataset
def forward(model, batch): return model(batch[0].view(32, 64)), batch[1]
"""),
    "squeeze, with a sigmoid": Case("""
targets = (labels == 0).float()
def model(): return nn.Sequential(nn.Linear(64, 1), nn.Sigmoid())
def loss(outputs, targets): return F.binary_cross_entropy(outputs.squeeze(), targets)
"""),
    "a global model, and train() with no return": Case("""
class Net(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
net = Net(nn.Linear(64, 16), nn.BatchNorm1d(16), nn.Linear(16, 3))
def model(): return net
"""),
    "numpy rows, from the end": Case("""
rows = [(row.double().numpy(), int(label)) for row, label in zip(inputs, labels)]
def dataset(node): return Subset(rows if node.index else wrap(inputs, targets), range(-420 + node.index, -129, 3))
"""),
    "packed sequences": Case("""
from torch.nn.utils.rnn import pack_sequence
def wrap(inputs, targets): return [(row.view(8, 8)[: 3 + at % 5], int(targets[at])) for at, row in enumerate(inputs)]
def collate(pairs): return pack_sequence([it[0] for it in pairs], False), torch.tensor([it[1] for it in pairs])
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(8, 8), nn.Linear(8, 3)
    def forward(self, packed): return self.head(self.gru(packed)[1][0])
model = Net
"""),
    "loader workers, a scheduler and checkpointing": Case(
        """
from torch.utils.checkpoint import checkpoint
class Rows(TensorDataset): pass
wrap = Rows
def train(model, dataset, node):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=4)
    for rows, truth in DataLoader(dataset, 32, num_workers=1, multiprocessing_context="spawn"):
        optimizer.zero_grad()
        F.cross_entropy(checkpoint(model, rows.to(node.device), use_reentrant=False), truth.to(node.device)).backward()
        optimizer.step()
        scheduler.step()
""",
        slow=True,
    ),
    "regression, no loss": Case(
        "targets = inputs[:, 0] / 2 + 2\ndef model(): return nn.Linear(64, 1)", "[training]\nlearning_rate = 0.003"
    ),
    "multi-label, no loss": Case("targets = (inputs[:, :3] > 0).float()"),
    "one-hot labels, no loss": Case("targets = F.one_hot(labels).float()"),
    "segmentation, no loss": Case(
        "inputs, targets = images, (images > 0).byte()\ndef model(): return nn.Conv2d(1, 2, 1)"
    ),
    "private, in place and squeezed": Case(
        """
targets = (labels == 0).float()
class Net(nn.Sequential):
    def forward(self, inputs): return super().forward(inputs).squeeze()
def model(): return Net(nn.Linear(64, 16), nn.ReLU(inplace=True), nn.Linear(16, 1))
def loss(outputs, targets): return F.binary_cross_entropy_with_logits(outputs, targets)
""",
        LOCAL,
    ),
    "private, a residual and a buffer": Case(
        """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.head, self.gain = nn.Linear(64, 64), nn.Linear(64, 3), nn.Parameter(torch.ones(64))
        self.register_buffer("centre", torch.tensor(0.1))
    def forward(self, inputs):
        hidden = self.inner(inputs - self.centre)
        hidden += inputs
        return self.head(self.gain * hidden)
model = Net
""",
        LOCAL,
    ),
    "string labels": Case(
        "def wrap(inputs, targets): return [(row, 'abc'[label]) for row, label in zip(inputs, targets)]",
        refusal="the labels are strings",
    ),
    "dicts, no forward": Case(
        "def wrap(inputs, targets): return [{'x': row, 'y': label} for row, label in zip(inputs, targets)]",
        refusal="add `def forward(model, batch):`",
    ),
    "a DataLoader for a data set": Case(
        "def wrap(inputs, targets): return DataLoader(TensorDataset(inputs, targets), 32)", refusal="return its Dataset"
    ),
    "a sigmoid, no loss": Case(
        "targets = (labels == 0).float()\ndef model(): return nn.Sequential(nn.Linear(64, 1), nn.Sigmoid())",
        refusal="ends in a sigmoid",
    ),
    "an autoencoder on [0, 1], no loss": Case(
        "inputs = targets = inputs.sigmoid()\ndef model(): return nn.Linear(64, 64)", refusal="add `def loss("
    ),
    "private regression, no loss": Case("targets = inputs[:, :3] + 2", LOCAL, refusal="functional.mse_loss"),
}
