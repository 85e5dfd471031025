"""On a simulated GPU: the CPU's results, with few waits for the device."""

from support import ROOT, python

SCRIPT = """
import dataclasses, torch
from simulated_kernels import gpu
from shoestring.models.generation import answers
from shoestring.models.init import init_model
from shoestring.settings.keys import build
from shoestring.tasks.embedding import cosent_loss

def model_of(recipe, **switches):
    sizes = {"model.width": 32, "model.layers": 1, "model.heads": 2, "data.length": 32}
    config = build({"recipe": recipe} | sizes).architecture(64)
    model = init_model(dataclasses.replace(config, **switches)).eval()
    for weight in model.parameters():
        weight.detach().normal_(0, 0.3)
    return model

def check(waits, work, *inputs):
    expected = work(*inputs)
    inputs = [each.to("sim") for each in inputs]
    gpu.waits.clear()
    found = work(*inputs)
    assert len(gpu.waits) == waits, gpu.waits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0, check_device=False)

torch.manual_seed(0)
for recipe in ("gpt", "gpt-max", "seq2seq"):
    check(2, lambda model: answers(model, [[5], [6, 7, 8]], (0, -1), 8), model_of(recipe))
ids, mask = torch.randint(64, (2, 50)), torch.arange(50) < torch.tensor([[50], [9]])
check(0, lambda model, *rows: model.hidden(*rows), model_of("encoder", window=2), ids, mask)
check(0, cosent_loss, torch.rand(4), torch.tensor([2.0, 1, 3, 1]))
"""


def test_answers_wait_every_few_tokens_and_training_passes_never():
    result = python(ROOT / "tests/devices/simulated_gpu.py", "h100", "-c", SCRIPT)
    assert result.returncode == 0, result.stderr
