import math

import pytest
import torch
from labml.configs import option
from support import assert_same_weights

import labml_lm
from labml_lm import Every, LMConfigs, OptimizerConfigs, UserError


def rates(run):
    return run.metrics["learning_rate"].values


@pytest.fixture
def config(config):
    return config | {"max_steps": 10, "optimizer.learning_rate": 0.1, "valid_every": 99}


@pytest.mark.parametrize(
    ("schedule", "factor"),
    [
        ("linear", lambda done: min((1 - done) / 0.8, 1)),
        ("constant", lambda done: 1),
        ("cosine", lambda done: math.cos(math.pi * done / 2) ** 2),
        (lambda done: 2 - done, lambda done: 2 - done),
    ],
    ids=["linear", "constant", "cosine", "function"],
)
def test_each_schedule_follows_a_warm_up_and_survives_a_resume(config, schedule, factor):
    paused = labml_lm.train(config | {"optimizer.warmup": 2}, schedule=schedule, stop_after_steps=4)
    run = labml_lm.resume(paused, **{"schedule": schedule} if callable(schedule) else {})
    assert rates(run) == pytest.approx([0.1 * min((step + 1) / 2, 1) * factor(step / 10) for step in range(10)])


@pytest.mark.parametrize(("schedule", "message"), [("cosin", "Did you mean 'cosine'"), (lambda done: -1, "gives -1")])
def test_a_wrong_schedule_is_refused(config, schedule, message):
    with pytest.raises(UserError, match=message):
        labml_lm.train(config, schedule=schedule)


def test_a_rate_that_the_users_code_sets_stands_and_survives_a_resume(config, capsys):
    callbacks = [Every(3, lambda c: c.progress.steps == 3 and c.optimizer.param_groups[0].update(lr=0.007))]
    whole = labml_lm.train(config, callbacks=callbacks)
    assert rates(whole) == [0.1] * 3 + [0.007] * 7
    assert capsys.readouterr().err.count("Your code set a learning rate at step 3") == 1
    paused = labml_lm.train(config, callbacks=callbacks, stop_after_steps=3)
    assert_same_weights(labml_lm.resume(paused, callbacks=[]), whole)


def test_a_torch_scheduler_in_a_hook_has_the_rate_to_itself(config):
    used = []

    class Scheduled(LMConfigs):
        def init(self):
            self._scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)

        def step(self, batch, batch_idx):
            super().step(batch, batch_idx)
            if self.mode.is_train:
                used.append(self.optimizer.param_groups[0]["lr"])
                self._scheduler.step()

    labml_lm.train(config, configs=Scheduled)
    assert used == pytest.approx([0.1 * 0.5**step for step in range(10)])


@pytest.fixture
def registered(monkeypatch):
    """An option on our own class, which is taken off again."""
    table = OptimizerConfigs._calculators
    monkeypatch.setitem(table, "optimizer", list(table["optimizer"]))
    option(OptimizerConfigs.optimizer, "RMSprop")(lambda c: torch.optim.RMSprop(c.parameters, c.learning_rate))


def test_a_users_optimizer_stands_beside_ours(config, registered, capsys):
    config |= {"optimizer": "RMSprop", "optimizer.learning_rate": 0.004, "optimizer.warmup": 2}
    run = labml_lm.train(config)
    assert rates(run)[:3] == [0.002, 0.004, 0.004]
    assert "RMSprop at a learning rate of 0.004, a warm-up of 2 steps" in capsys.readouterr().err
    assert_same_weights(labml_lm.resume(labml_lm.train(config, stop_after_steps=5)), run)


def test_an_optimizer_from_the_configs_own_option_takes_the_keys_too(config):
    class Own(LMConfigs):
        pass

    option(Own.optimizer, "plain")(lambda c: torch.optim.SGD(c.model.parameters(), 5.0, momentum=0.1))
    keys = config | {"optimizer.momentum": "0.9"}
    resumed = labml_lm.resume(labml_lm.train(keys, configs=Own, stop_after_steps=5), configs=Own)
    assert_same_weights(resumed, labml_lm.train(config, optimizer="SGD"))
    assert_same_weights(labml_lm.train(config, configs=Own, optimizer="Muon"), labml_lm.train(config))
    with pytest.raises(UserError, match=r"optimizer\.betas means nothing to your SGD"):
        labml_lm.train(config | {"optimizer.betas": (0.5, 0.5)}, configs=Own)


def test_the_schedule_goes_on_after_the_optimizers_state_is_loaded(config):
    states = []

    def roll_back(c):
        states.append(c.optimizer.state_dict())
        c.optimizer.load_state_dict(states[0])

    assert rates(labml_lm.train(config, callbacks=[Every(3, roll_back)])) == rates(labml_lm.train(config))


def test_a_class_that_means_something_else_by_schedule_is_refused(config):
    class Clashing(LMConfigs):
        schedule: object

    class Choosing(LMConfigs):
        schedule: str = "constant"

    option(Clashing.schedule, "by_step")(lambda: lambda step: float(step > 2))
    with pytest.raises(UserError, match="Rename yours"):
        labml_lm.train(config, configs=Clashing)
    assert rates(labml_lm.train(config, configs=Choosing)) == [0.1] * 10


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (lambda optimizer: optimizer.param_groups[0].update(lr=0.02), [0.02] * 10),
        (lambda optimizer: optimizer.param_groups[0].update(lr=float("0.1")), [0.1] * 10),
        (lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 99), [0.1] * 10),
    ],
    ids=["another", "the same", "scheduler"],
)
def test_a_rate_that_init_sets_stands(config, setting, expected, capsys):
    class Own(LMConfigs):
        def init(self):
            setting(self.optimizer)

    assert rates(labml_lm.train(config, configs=Own)) == expected
    assert "Your code set a learning rate" in capsys.readouterr().err


class Counting(torch.optim.Optimizer):
    """With state in its groups, as Prodigy has, and in lists of tensors, as Shampoo has."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "count": 0, "scale": torch.ones(())})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            group["scale"].mul_(0.9)
            for p in group["params"]:
                self.state[p]["past"] = past = [*self.state[p].get("past", [])[-1:], (p.grad.clone(), {"weight": 2})]
                p -= group["lr"] * group["scale"] / group["count"] * sum(grad * more["weight"] for grad, more in past)


def test_any_state_of_an_optimizer_survives_a_resume(config):
    class Own(LMConfigs):
        pass

    option(Own.optimizer, "counting")(lambda c: Counting(c.model.parameters()))
    run = labml_lm.train(config, configs=Own, stop_after_steps=3)
    run = labml_lm.resume(labml_lm.resume(run, configs=Own, stop_after_steps=6), configs=Own)
    assert_same_weights(run, labml_lm.train(config, configs=Own))
