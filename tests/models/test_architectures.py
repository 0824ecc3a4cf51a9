"""Whatever the architecture, a success holds under `generate`, or the model is refused."""

import re
from pathlib import Path

import pytest
import torch

from pipeline import InputError
from pipeline.core.records import Pair
from pipeline.models.describe import describe
from pipeline.models.loading import load_model
from pipeline.runtime.runtime import Runtime
from pipeline.settings.study import Job, ModelSpec
from tests import tiny
from tests.models.architectures import MORE_SHAPES

SHAPES = tiny.SHAPES | MORE_SHAPES | {"t5": {}}
NO_SOFT_PROMPTS = {"gemma3", "gemma3n_text", "gemma4_text"}
NO_INT8 = {"mixtral", "qwen3_moe"}


def reachable_pairs(model):
    """Targets of one and two tokens, which a one-token prompt brings about, and that need one."""
    pairs, layout = [], model.layout
    for number, state in enumerate(([3, 4], [9, 8, 7, 6, 5, 4, 3], [20, 1, 2, 11])):
        prompts = [[], *([token] for token in range(7 * number + 1, tiny.SPECIAL, 3))]
        inputs = ([*layout.opening, *prompt, *state, *layout.closing] for prompt in prompts)
        outputs = (tiny.generated(model.network, ids, 1 + number % 2) for ids in inputs)
        unprompted = next(outputs)
        if target := next((o for o in outputs if o != unprompted and max(o) < tiny.SPECIAL), None):
            pairs.append(Pair(f"planted-{number}", None, None, state, target))
    return [*pairs, *(Pair(str(token), None, None, [5, 6], [token]) for token in (0, 9, 17))]


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_auto_and_soft_hold_under_generate_in_fp32_and_int8(tmp_path, monkeypatch, shape):
    monkeypatch.setitem(tiny.SHAPES, shape, SHAPES[shape])
    spec, refusals, prompted = ModelSpec(name=tiny.save(tmp_path, shape)), {}, 0
    for precision in ("fp32", "int8"):
        for method in ("auto", "soft"):
            try:
                if method == "auto":
                    runtime = None
                    source = describe(spec, Job(models=[spec], precision=precision)).source
                    runtime = Runtime(model := load_model(source, precision, False))
                    assert not runtime.checked.warning or shape in ("phi3:long", *tiny.TOO_NEW)
                    pairs = reachable_pairs(model)
                rows = tiny.search(model, pairs, method, runtime, lengths=[3], budget=22)
            except InputError as refusal:
                refusals[precision, method] = str(refusal)
                if runtime is None:
                    break
                continue
            assert not any(row.error for row in rows)
            for row in {row.pair_id: row for row in reversed(rows) if row.reached}.values():
                assert tiny.written_after(model, row) == row.target_ids
                prompted += row.prompt_length > 0
    assert prompted
    expected = {(each, "soft") for each in ("fp32", "int8") if shape in NO_SOFT_PROMPTS}
    assert refusals.keys() == expected | ({("int8", "auto")} if shape in NO_INT8 else set())
    for (precision, method), reason in refusals.items():
        assert ("cannot take a soft prompt" if method == "soft" else precision) in reason


def test_the_docs_list_every_architecture_that_is_tested():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    assert {shape.partition(":")[0] for shape in SHAPES} <= set(re.findall(r"`(\w+)`", page))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["neighbours", "later tokens"])
def test_a_model_whose_logits_depend_on_its_batch_runs_one_sequence_at_a_time(fault):
    def leak(_module, _inputs, hidden):
        return hidden + 3 * (hidden.mean(0) if fault == "neighbours" else hidden[:, -1:])

    model = tiny.model("opt:350m")
    model.network.model.decoder.final_layer_norm.register_forward_hook(leak)
    runtime = Runtime(model)
    assert "one sequence at a time" in runtime.checked.warning
    pairs = reachable_pairs(model)
    rows = tiny.search(model, pairs, "exhaustive", runtime, lengths=[1])
    for row in (row for row in rows if row.k == 1):
        assert row.reached or "planted" not in row.pair_id
        assert not row.reached or tiny.written_after(model, row) == row.target_ids


def test_a_model_that_gives_no_gradient_is_refused_only_where_one_is_needed():
    model = tiny.model("opt:350m")
    model.network.lm_head.register_forward_hook(lambda *call: call[2].detach())
    runtime, pairs = Runtime(model), [("ab", "qjq")]
    with pytest.raises(InputError, match=r"gives no gradient.*random"):
        tiny.search(model, pairs, "gcg", runtime)
    assert tiny.search(model, pairs, "random", runtime, budget=20)[-1].status == "not_found"


def test_a_model_that_cannot_run_is_refused_with_its_reason():
    model = tiny.model("opt:350m")
    model.network.lm_head.register_forward_hook(lambda *_: torch.zeros(2) + torch.zeros(3))
    with pytest.raises(InputError, match=r"cannot generate text in fp32: The size of tensor"):
        Runtime(model)
