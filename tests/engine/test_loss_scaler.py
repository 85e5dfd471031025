import torch

from shoestring.engine.loss_scaler import LossScaler
from shoestring.settings.schema import OptimizerSettings


def step_grad_scaler(scaler, overflowed):
    weight = torch.ones(1, requires_grad=True)
    scaler.scale(weight.sum() * (torch.inf if overflowed else 1.0)).backward()
    scaler.step(torch.optim.SGD([weight]))
    scaler.update()


def test_it_gives_the_scales_of_grad_scaler_and_loads_its_state():
    ours, theirs, scales = LossScaler(OptimizerSettings()), torch.GradScaler("cpu"), []
    for step in range(6100):
        overflowed = step in (0, 1, 2001, 6050)  # 2001 is one update short of a doubling
        ours.update(overflowed)
        step_grad_scaler(theirs, overflowed)
        assert ours.scale == theirs.get_scale(), step
        scales.append(ours.scale)
        if step in (3000, 5000):
            state = (theirs if step == 3000 else ours).state_dict()
            ours = LossScaler(OptimizerSettings())
            ours.load_state_dict(state)
    assert [scales[step] for step in (2001, 4001, 6001, 6050)] == [2**13, 2**14, 2**15, 2**14]


def test_the_scale_never_falls_below_one():
    scaler = LossScaler(OptimizerSettings())
    for _ in range(20):
        scaler.update(overflowed=True)
    assert scaler.scale == 1


def test_without_fp16_nothing_is_scaled_or_stored():
    scaler = LossScaler(None)
    scaler.load_state_dict(LossScaler(OptimizerSettings()).state_dict())
    scaler.update(overflowed=True)
    assert (scaler.scale, scaler.state_dict()) == (1, {})
