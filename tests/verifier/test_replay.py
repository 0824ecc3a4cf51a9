import torch

from pipeline.core.records import NO_PROMPT
from pipeline.goals.problem import Problem
from tests import tiny
from tests.tiny import replay


def test_a_models_own_generation_config_changes_no_verdict(model):
    other, problem = tiny.model(), Problem((), (1, 2, 1), (1, 1, 2))
    other.network.generation_config.update(
        do_sample=True,
        num_beams=3,
        repetition_penalty=5.0,
        no_repeat_ngram_size=1,
        suppress_tokens=[2],
        eos_token_id=1,
        max_length=2,
        stop_strings=["b"],
        prompt_lookup_num_tokens=2,
    )
    assert replay(other, problem, NO_PROMPT) == replay(model, problem, NO_PROMPT)


def test_a_tie_is_not_reached():
    model = tiny.model("llama")
    (favourite,) = tiny.generated(model.network, [1, 2], 1)
    head = model.network.lm_head.weight
    head[tiny.ROWS - 1] = head[favourite]
    verdict = replay(model, Problem((), (1, 2), (favourite,)), NO_PROMPT)
    assert (verdict.margin, verdict.reached) == (0, False)


def test_the_lone_generate_is_never_left_to_cudnn():
    model, seen = tiny.model("opt:350m"), set()
    model.network.register_forward_pre_hook(
        lambda *_: seen.add(torch.backends.cuda.cudnn_sdp_enabled())
    )
    replay(model, Problem((), (1, 2), (3, 4)), NO_PROMPT)
    assert seen == {False}
