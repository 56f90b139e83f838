"""Build one of our optimizers on the parameter groups of a transformers ``Trainer``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from fusestep.integrations._trainer_clipping import check_guard
from fusestep.integrations._trainer_optimizer import Choice, Request
from fusestep.optim.fused import FusedOptimizer
from fusestep.optim.muon import Muon, groups_for_model
from fusestep.validation import invalid

#: The keywords under which a trainer may put its parameter groups among an optimizer's options.
GROUP_KEYS = ("params", "model", "optimizer_dict")


def try_out(request: Request, trainer: Any) -> None:
    """Raise now for an option that the trainer's optimizer would refuse, by building one on a stand-in model."""
    cls, options = request.for_trainer(trainer).choose(trainer.args, *trainer.optimizer_cls_and_kwargs or ())
    options = {key: value for key, value in options.items() if key not in (*GROUP_KEYS, "assign")}
    model = nn.Sequential(nn.Linear(1, 1, bias=False, device="meta"))
    check_guard(_build((cls, options), model, [{"params": list(model.parameters())}]), trainer.args)


def replace_optimizer(request: Request, trainer: Any) -> None:
    """Put our optimizer in the place of another library's. A scheduler that the trainer has then drives ours."""
    given, scheduler = trainer.optimizer, trainer.lr_scheduler
    if any(state.get("step", 1) for state in given.state.values()):
        raise invalid("optimizers", type(given), "it has taken steps. Pass a new one, and resume from a checkpoint")
    groups = [
        {key: value for key, value in group.items() if key == "weight_decay" or value != given.defaults.get(key, ...)}
        for group in given.param_groups
    ]
    if (decay := request.options.get("weight_decay")) is not None:
        for group in [group for group in groups if group.get("weight_decay")] or groups:
            group["weight_decay"] = decay
    if scheduler is not None and request.options.get("lr", given.defaults["lr"]) != given.defaults["lr"]:
        raise invalid("lr", request.options["lr"], "the trainer's scheduler has its rates already; set it there")
    ours = _build(request.choose(trainer.args, type(given), given.defaults), trainer.model, groups)
    check_guard(ours, trainer.args)
    if scheduler is not None:
        if len(ours.param_groups) != len(groups):
            raise invalid("optimizers", type(scheduler), "Muon splits the groups; leave the scheduler out")
        # Schedulers keep the old optimizer, so it shows them our groups and state, and seems to have stepped.
        given.param_groups, given._opt_called = ours.param_groups, True
        ours.register_load_state_dict_post_hook(lambda loaded: setattr(given, "state", loaded.state))
        given.state = ours.state
    trainer.optimizer = ours


def splits_groups(choice: Choice) -> bool:
    return issubclass(choice[0], Muon) and "adamw" in choice[1]


def _build(choice: Choice, model: nn.Module, groups: Sequence[Mapping[str, Any]]) -> FusedOptimizer:
    """Build the optimizer. Muon splits each group into its matrices and the rest, as ``for_model`` does."""
    cls: Any = choice[0]
    options = dict(choice[1])
    if splits_groups(choice):
        adamw = options.pop("adamw")
        roles = groups_for_model(model, adamw, options.pop("assign", None), options)
        role_of = {param: index for index, role in enumerate(roles) for _, param in role["params"]}
        groups = [
            {**role, **group, **(adamw if "rule" in role else {}), "params": params}
            for group in groups
            for index, role in enumerate(roles)
            if (params := [param for param in group["params"] if role_of.get(param, len(roles) - 1) == index])
        ]
        options.setdefault("adjust_lr_fn", "match_rms_adamw")
    optimizer: FusedOptimizer = cls([dict(group) for group in groups], **options)
    return optimizer
