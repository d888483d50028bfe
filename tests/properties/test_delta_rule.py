"""The delta rule and its layer follow float64 at any shape, layout and mix of options."""

import torch

from tests.support.delta_rule import check_net, check_rule, net_arguments, rule_arguments

from .case import for_any_case


def heads(case):
    key_heads = case.size(2)
    return key_heads, key_heads * case.size(3)


@for_any_case
def test_gated_delta_rule(case):
    batch, tokens = case.size(3), case.size(100)
    options = {"use_qk_l2norm_in_kernel": case.flag(), "output_final_state": case.flag()}
    options["scale"] = case.pick([None, 0.7])
    if case.flag():
        batch, options["cu_seqlens"] = 1, case.indices(tokens, case.size(5) + 1).sort().values
    sizes, decay = (8 * case.size(20), 8 * case.size(12)), case.pick([0.0, 0.1, 30.0])
    arguments = rule_arguments(case, case.dtype, batch, tokens, heads(case), sizes, decay, **options)
    for name in ("g", "beta", "initial_state"):
        arguments[name] = arguments[name].to(case.floats(1).dtype)
    check_rule(case, arguments | case.pick([{}, {"initial_state": None}]))


@for_any_case
def test_delta_net(case):
    sizes, parameters = (8 * case.size(16), 8 * case.size(16)), case.pick([torch.float32, torch.bfloat16])
    arguments = net_arguments(case, case.dtype, case.size(2), case.size(70), heads(case), sizes, parameters)
    absent = case.pick([(), ("state",), ("conv_state", "state")])
    check_net(case, arguments | dict.fromkeys(absent))
