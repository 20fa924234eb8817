"""The algorithms on single matrices, against plain forms of them and exact least squares."""

import pytest
import torch

from swarm.compress import gptq, sparsegpt, width
from swarm.compress.grid import Scheme, fit_grid
from swarm.compress.hessian import PRUNING_DAMPING, ROUNDING_DAMPING, Hessian
from swarm.compress.options import Sparsity

INPUTS = 160  # This is more than one batch of inputs.
OUTPUTS = 24
SCHEMES = [
    Scheme(4, 32, False, torch.bfloat16),
    Scheme(4, 16, True, torch.float16),
    Scheme(8, None, True, torch.bfloat16),
]
SINGULAR = ["one token", "one token many times", "dead inputs", "a huge input"]


def problem(seed, tokens=2000, damping=0.01):
    """Weights, and the Hessian of inputs that are correlated and of unlike sizes."""
    torch.manual_seed(seed)
    mixing = torch.randn(INPUTS, INPUTS) * torch.logspace(0, -2, INPUTS)[:, None] * torch.randn(INPUTS).exp()
    hessian = Hessian(INPUTS, torch.device("cpu"))
    for rows in (torch.randn(tokens, INPUTS) @ mixing).split(700):
        hessian.add(rows)
    return torch.randn(INPUTS, OUTPUTS), hessian.damp(damping)


def cost(changed, weights, hessian):
    difference = (changed - weights).double()
    return float((difference * (hessian.double() @ difference)).sum())


def best_with(kept, weights, hessian):
    """The least-squares weights for one output, of which only these may differ from zero."""
    best = torch.zeros_like(weights)
    best[kept] = torch.linalg.solve(hessian[kept][:, kept].double(), (hessian[kept] @ weights).double()).float()
    return best


@pytest.mark.parametrize("scheme", SCHEMES[:2])
def test_gptq_is_the_optimal_brain_surgeons_update_an_input_at_a_time(scheme):
    weights, hessian = problem(0)
    grid = fit_grid(weights, scheme, hessian.diagonal().contiguous())
    order = torch.randperm(INPUTS)
    remaining = weights.double()
    inverse = hessian.double().inverse()
    expected = torch.empty_like(weights)
    for index in order:
        expected[index] = grid.values(grid.steps(remaining.float()))[index]
        remaining -= torch.outer(inverse[index] / inverse[index, index], remaining[index] - expected[index])
        inverse -= torch.outer(inverse[index], inverse[index]) / inverse[index, index]
    is_same = gptq.gptq(weights, hessian, grid, order).values() == expected
    assert is_same.all(0).sum() >= OUTPUTS - 1  # A weight at the very middle of a step may round either way.


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_refinement_lowers_the_error_and_codes_stay_in_range(scheme, seed):
    weights, hessian = problem(seed)
    weights[:32, 0] = 0
    weights[:, 1] = weights[:, 1].abs()
    grid = fit_grid(weights, scheme, hessian.diagonal().contiguous())
    first = gptq.gptq(weights, hessian, grid, torch.arange(INPUTS))
    results = gptq.Quantized(grid, grid.steps(weights)), first, gptq.descend(weights, hessian, first)
    nearest, swept, descended = (cost(result.values(), weights, hessian) for result in results)
    assert descended < swept < 0.7 * nearest
    for result in results:
        codes = result.steps.unflatten(0, (len(grid.zeros), -1)) + result.grid.zeros[:, None]
        assert torch.equal(codes, codes.round().clamp(0, scheme.top))
        assert torch.equal(result.grid.scales, result.grid.scales.to(scheme.scale_dtype).float())


@pytest.mark.parametrize("sparsity", [Sparsity(0.5), Sparsity(0.3), Sparsity(0.5, 4)])
def test_pruning_has_its_pattern_beats_magnitude_and_survives_quantization(sparsity):
    weights, hessian = problem(1)
    pruned = sparsegpt.prune(weights, hessian, sparsity)
    run = sparsity.run or INPUTS
    count = round(sparsity.share * run)
    assert ((pruned == 0).view(-1, run, OUTPUTS).sum(1) == count).all()
    runs = weights.view(-1, run, OUTPUTS)
    by_magnitude = runs.scatter(1, runs.abs().topk(count, 1, largest=False).indices, 0).view_as(weights)
    assert cost(pruned, weights, hessian) < 0.2 * cost(by_magnitude, weights, hessian)
    best = torch.stack([best_with(own != 0, whole, hessian) for own, whole in zip(pruned.T, weights.T, strict=True)], 1)
    swept = sparsegpt.sparsegpt(weights, hessian, sparsity)
    assert cost(pruned, weights, hessian) < min(1.05 * cost(best, weights, hessian), cost(swept, weights, hessian))
    assert not gptq.quantize(pruned, hessian, SCHEMES[0], keeps_zeros=True).values()[pruned == 0].any()


@pytest.mark.parametrize("units", [INPUTS, 10])
def test_the_kept_units_get_the_least_squares_weights(units):
    weights, hessian = problem(2)
    weights.view(units, -1)[3] *= 1e-4
    kept, changed = width.remove_units(weights, hessian, units, units * 7 // 10)
    assert len(kept) == units * 7 // 10 and 3 not in kept
    inputs = width.unit_positions(kept, INPUTS // units)
    torch.testing.assert_close(changed[inputs], best_with(inputs, weights, hessian)[inputs], atol=2e-3, rtol=1e-3)


def singular_problem(kind):
    """Weights, inputs whose Hessian is singular, and that Hessian before it is damped."""
    torch.manual_seed(0)
    rows = {
        "one token": torch.randn(1, INPUTS),
        "one token many times": torch.randn(1, INPUTS).expand(100_000, -1),
        "dead inputs": torch.randn(500, INPUTS) * (torch.arange(INPUTS) < 5),
        "a huge input": torch.randn(50, INPUTS) * (1 + 1e8 * (torch.arange(INPUTS) == 7)),
    }[kind]
    hessian = Hessian(INPUTS, torch.device("cpu"))
    hessian.add(rows)
    return torch.randn(INPUTS, OUTPUTS), rows, hessian


@pytest.mark.parametrize("kind", SINGULAR)
def test_a_singular_hessian_still_gives_weights_near_the_original(kind):
    weights, rows, hessian = singular_problem(kind)
    rounded = gptq.quantize(weights, hessian.damp(ROUNDING_DAMPING), SCHEMES[0], keeps_zeros=False).values()
    sizes = rows.std(0, correction=0).clamp(min=1)[:, None]  # Each input counts, and a huge one the most.
    assert (sizes * (rounded - weights)).norm() < 0.12 * (sizes * weights).norm()


@pytest.mark.parametrize("kind", SINGULAR)
def test_pruning_with_a_singular_hessian_keeps_the_outputs_and_makes_no_large_weight(kind):
    weights, rows, hessian = singular_problem(kind)
    damped = hessian.damp(PRUNING_DAMPING)
    _, narrowed = width.remove_units(weights, damped, INPUTS, INPUTS // 2)
    for pruned in (sparsegpt.prune(weights, damped, Sparsity(0.5)), narrowed):
        assert (rows @ (pruned - weights)).norm() < 0.5 * (rows @ weights).norm()
        assert pruned.abs().max() < 1.5 * weights.abs().max()
