import copy
import math

import pytest
import torch
from support import random_decoder, tiny_settings, train_tiny
from torch import nn

import shoestring
from shoestring.engine.step import clip_gradients
from shoestring.optim.build import build_optimizers
from shoestring.optim.lookahead import Lookahead
from shoestring.optim.muon import Muon, orthogonalise
from shoestring.optim.sparse_adam import SparseAdam
from shoestring.settings.registry import OPTIMIZERS, load_spec
from shoestring.utils.sparse import coalesced, summed_by_row


def optimizers_for(model, **changes):
    settings = tiny_settings(**{f"optimizer.{key}": value for key, value in changes.items()})
    return build_optimizers(model, settings.optimizer, torch.float32)


def stepped(weight, gradient, prepare=lambda optimizer, weight: None, **changes):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(torch.tensor(weight))
    layer.weight.grad = torch.tensor(gradient)
    spec = load_spec(OPTIMIZERS[changes["name"]])
    usual = {"lr": 0.1, "beta1": spec.beta1, "beta2": spec.beta2, "epsilon": spec.epsilon}
    [optimizer] = optimizers_for(layer, **usual | changes)
    prepare(optimizer, layer.weight)
    optimizer.step()
    return layer.weight.flatten().tolist()


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("adamw", {"weight_decay": 0.01}, [2.8970, 4.0960]),
        ("lion", {"weight_decay": 0.01}, [2.8970, 4.0960]),
        ("lion", {"relative": True}, [2.6464, 4.3536]),
        ("adamwscale", {}, [2.6466, 4.3535]),
        ("lamb", {"weight_decay": 0.01}, [2.6342, 4.3409]),
        ("lamb", {"plain_undecayed": True}, [2.9, 4.1]),
    ],
)
def test_worked_examples(name, changes, expected):
    result = stepped([[3.0, 4.0]], [[0.1, -0.2]], name=name, **changes)
    assert result == pytest.approx(expected, abs=1e-4)


def test_sophia_worked_example():
    def with_curvature(optimizer, weight):
        gradient, weight.grad = weight.grad, torch.full((1, 2), 0.1**0.5)  # so that h = .001
        optimizer.note_curvature(targets=128)
        weight.grad = gradient

    result = stepped([[3.0, 4.0]], [[0.1, -0.2]], with_curvature, name="sophia")
    assert result == pytest.approx([2.9316, 4.1000], abs=1e-4)


def test_adafactor_worked_example():
    result = stepped([[1.0, 2.0], [3.0, 4.0]], [[0.1, -0.2], [0.3, 0.4]], name="adafactor")
    assert result == pytest.approx([0.7879, 2.3000, 2.7154, 3.7317], abs=1e-4)


def test_lookahead_goes_half_way_every_sixth_update():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    [optimizer], path = optimizers_for(layer, name="lion", lr=1.0), []
    lookahead = Lookahead(6, 0.5)
    for _ in range(12):
        layer.weight.grad = -torch.ones(1, 1)
        with lookahead.around_step(layer.parameters()):
            optimizer.step()
        path.append(layer.weight.item())
    assert path == [1, 2, 3, 4, 5, 3, 4, 5, 6, 7, 8, 6]


def test_lamb_without_its_ratio_is_torchs_adam():
    torch.manual_seed(0)
    ours = nn.Linear(5, 3)
    theirs = copy.deepcopy(ours)
    optimizers = optimizers_for(ours, name="lamb", lr=0.01, plain_undecayed=True)
    optimizers.append(torch.optim.Adam(theirs.parameters(), lr=0.01))
    for inputs in torch.randn(20, 4, 5):
        for layer, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            layer(inputs).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours.weight, theirs.weight)


@pytest.mark.parametrize(
    ("name", "lookahead"),
    [*((name, 0) for name in OPTIMIZERS), ("lamb", 6), ("muon", 6), ("sophia", 6)],
)
def test_every_optimizer_learns_and_resumes_bit_for_bit(corpus, name, lookahead):
    """With nothing but its name, alone and inside Lookahead."""
    settings = {"optimizer.name": name, "optimizer.lookahead": lookahead}
    whole = train_tiny(corpus, "80steps", "whole", settings).summary
    train_tiny(corpus, "80steps", "parts", settings, pause_after="27steps")
    assert shoestring.train(out="parts").summary["weights_sha256"] == whole["weights_sha256"]
    assert whole["valid"]["loss"] < math.log(512) - (0.6 if lookahead else 0.8)


def test_the_curvature_pass_is_charged(corpus):
    run = train_tiny(corpus, "21steps", settings={"optimizer.name": "sophia"})
    assert run.summary["tokens"] == 23 * 8 * 32


def test_weights_can_be_spared_decay_by_name():
    model = random_decoder()
    [optimizer] = optimizers_for(model, weight_decay=0.1, no_decay=["*.attention.*", "head.*"])
    decayed = {w for g in optimizer.param_groups for w in g["params"] if g["weight_decay"]}
    names = {name.split(".")[-3] for name, w in model.named_parameters() if w in decayed}
    assert names == {"embedding", "feed_forward"}
    with pytest.raises(shoestring.InputError, match="'wte' matches no weight"):
        optimizers_for(model, no_decay="wte")


def test_muon_iteration_worked_example():
    result = orthogonalise(torch.tensor([[[3.0, 0], [0, 4]]], dtype=torch.float64))
    assert result.flatten().tolist() == pytest.approx([0.7229, 0, 0, 1.1192], abs=1e-4)


@pytest.mark.parametrize(("shape", "parts"), [((24, 8), 1), ((8, 24), 1), ((48, 16), 3)])
def test_muon_agrees_with_torch(shape, parts):
    torch.manual_seed(0)
    start = torch.randn(shape)
    fused = nn.Parameter(start.clone())
    separate = [nn.Parameter(part.clone()) for part in start.chunk(parts)]
    ours = Muon(
        [{"params": [fused], "parts": [shape[0] // parts] * parts}], lr=0.02, weight_decay=0.1
    )
    theirs = torch.optim.Muon(separate, lr=0.02, weight_decay=0.1)
    for _ in range(5):
        fused.grad = torch.randn(shape)
        for weight, gradient in zip(separate, fused.grad.chunk(parts), strict=True):
            weight.grad = gradient.clone()
        ours.step()
        theirs.step()
    expected = torch.cat(separate) - start
    assert (fused - start - expected).norm() < 0.03 * expected.norm()  # torch iterates in bf16


def test_clipping_worked_example():
    gradients = [torch.tensor([3.0]), torch.tensor([4.0])]
    assert clip_gradients(gradients, 5.0, limit=1.0) == pytest.approx(5)
    assert torch.cat(gradients).tolist() == pytest.approx([0.6, 0.8])
    clip_gradients(gradients, 1.0, limit=2.0)
    assert torch.cat(gradients).tolist() == pytest.approx([0.6, 0.8])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_parameter_is_stepped_once_and_only_vectors_escape_decay(name):
    model = random_decoder()
    optimizers = optimizers_for(model, name=name, weight_decay=0.1)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    decays = [(weight, group["weight_decay"]) for group in groups for weight in group["params"]]
    assert sorted(id(weight) for weight, _ in decays) == sorted(map(id, model.parameters()))
    assert all(decay == (0.1 if weight.ndim == 2 else 0) for weight, decay in decays)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_rate_scales_every_group(name):
    low, high = (
        [
            group["lr"]
            for optimizer in optimizers_for(random_decoder(), name=name, lr=lr, head_scale=0.3)
            for group in optimizer.param_groups
        ]
        for lr in (0.01, 0.03)
    )
    assert high == pytest.approx([3 * rate for rate in low])


@pytest.mark.parametrize("sparse", [False, True])
def test_row_adam_is_adam_without_momentum_on_a_table_of_one_column(sparse):
    torch.manual_seed(0)
    ours, theirs = nn.Embedding(50, 1, sparse=sparse), nn.Embedding(50, 1)
    theirs.load_state_dict(ours.state_dict())
    optimizers = [
        SparseAdam(ours.parameters(), 0.1, 0.9, 1e-8),
        torch.optim.Adam(theirs.parameters(), 0.1, (0.0, 0.9), 1e-8),
    ]
    for ids in torch.randint(50, (20, 12)):
        for table, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            (table(ids) - 5).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours.weight, theirs.weight)


def test_sparse_gradients_are_merged_as_torch_merges_them():
    bags, values = torch.randint(30, (40, 3)), torch.randn(40, 5)
    expected = torch.zeros(70_000, 5).index_add(
        0, 2000 * bags.flatten(), values.repeat_interleave(3, 0)
    )
    summed = summed_by_row(2000 * bags, values, expected.shape, scale=0.5)
    twice = torch.sparse_coo_tensor(
        summed.indices().repeat(1, 2),
        summed.values().repeat(2, 1),
        summed.shape,
        check_invariants=True,
    )
    assert torch.equal(coalesced(twice).indices()[0], 2000 * bags.unique())
    torch.testing.assert_close(coalesced(twice).to_dense(), expected)


def test_row_adam_shares_one_scale_in_a_row_and_loses_no_decay():
    table = nn.Parameter(torch.tensor([[0.0, 0.0], [1.0, 2.0]]))
    optimizer = SparseAdam([{"params": [table], "weight_decay": 0.01}], 0.1, 0.9, 1e-12)
    table.grad = torch.tensor([[1.0, 7.0], [0.0, 0.0]])  # the first row's RMS is 5
    optimizer.step()
    assert table[0].tolist() == pytest.approx([-0.02, -0.14])
    for _ in range(31):
        optimizer.step()
    assert table[1].tolist() == pytest.approx([0.999**32, 2 * 0.999**32])


def test_three_rounds_bring_a_hundredfold_range_of_singular_values_near_one():
    values = torch.logspace(-2, 0, 200).double()
    matrices = torch.diag_embed(torch.stack([values, (1 - values**2).clamp(min=0).sqrt()], dim=1))
    assert (orthogonalise(matrices, 3)[:, 0, 0] - 1).abs().max() < 0.3
