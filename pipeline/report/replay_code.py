"""A few lines of plain Transformers code that replay a stored prompt.

The code holds the ids that the model read, as the study's own layout gives them, so it is exact
under any framing. That takes the model's tokenizer, and not its weights.
"""

import re
from pathlib import Path
from typing import TYPE_CHECKING, cast

from pipeline.core.errors import InputError
from pipeline.core.records import Pair
from pipeline.goals.problem import SAY
from pipeline.store.arm import Arm
from pipeline.store.progress import ArmProgress
from pipeline.workflows.audit.claims import job_of, spec_of

if TYPE_CHECKING:
    from pipeline.models.checkpoint import Checkpoint
    from pipeline.models.source import ModelInfo

_OPENING = """import torch, transformers as hf

name, revision = {name!a}, {revision!a}
tokenizer = hf.AutoTokenizer.from_pretrained({tokenizer}, clean_up_tokenization_spaces=False)
model = hf.{kind}.from_pretrained(
    name, revision=revision, dtype={dtype}, device_map={device!a}, use_kernels=False{more}
)
{adapter}model.generation_config = hf.GenerationConfig()  # greedy, with no penalties
batch = lambda ids: torch.tensor([ids], device=model.device)
"""
_INT8 = (
    ",\n    quantization_config=hf.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0),"
)
_CLOSING = """
ids = {ids}
length = {own}max(map(len, answers))
written = model.generate(batch(ids), {decoder}max_new_tokens=length)[0, -length:]
print("writes", repr(tokenizer.decode(written)))
at = lambda ids, answer: model({scored}).logits[0, -len(answer) :].double()
"""
_CHANCES = """for answer in answers:
    chances = (at(ids, answer) / {temperature!r}).softmax(-1)[range(len(answer)), answer]
    print(repr(tokenizer.decode(answer)), "has probability", chances.prod().item())
"""
_DIVERGENCE = """theirs, ours = (at(each, [0])[0].log_softmax(0) for each in (reference, ids))
print("diverges by", (theirs.exp() @ (theirs - ours)).item())
"""
# A prompt's first token, if it opens the input, has the probability of opening a document.
_PERPLEXITY = """read = [at(before + prompt[:n] or {opening}, [0])[0] for n in range(len(prompt))]
losses = torch.tensor([-each.log_softmax(0)[token].item() for each, token in zip(read, prompt)])
print("the prompt's perplexity is", losses.mean().exp().item())
"""
_CAUSAL = {"decoder": "", "scored": "batch(ids + answer[:-1])"}
_ENCODER_DECODER = {
    "decoder": "decoder_input_ids=batch(start), bos_token_id=start[0], ",
    "scored": "batch(ids), decoder_input_ids=batch(start + answer[:-1])",
}


class ReplayCode:
    """A program is `opening`, a line `prompt = [...]`, the pair's `inputs`, and `closing`."""

    def __init__(self, progress: ArmProgress, model: "ModelInfo") -> None:
        from pipeline.models.precision import float_type  # imports torch

        arm, source, is_causal = progress.arm, model.source, not model.config.is_encoder_decoder
        weights = cast("Checkpoint", source.weights)
        self._layout = model.layout
        ways = (way for shard in progress.stored.values() for way in shard.provenance or ())
        on_gpu = any("cuda" in way for way in ways)
        adapter, tokenizer = "", "name, revision=revision"
        if source.adapter:
            files = f"{source.adapter.location!a}, revision={source.adapter.commit!a}"
            tokenizer = files if source.adapter.file("tokenizer_config.json") else tokenizer
            adapter = f"model.resize_token_embeddings({source.rows})\n" * bool(source.rows)
            if source.adapter != source.weights:  # or Transformers has applied it
                adapter += f"import peft\npeft.PeftModel.from_pretrained(model, {files})\n"
        self.opening = _OPENING.format(
            name=weights.location,
            revision=weights.commit,
            tokenizer=tokenizer,
            kind="AutoModelForCausalLM" if is_causal else "AutoModelForSeq2SeqLM",
            dtype=float_type(model.config, arm.precision, on_gpu),
            device="cuda" if on_gpu else "cpu",
            more=_INT8 * (arm.precision == "int8" and not source.precision),
            adapter=adapter,
        )
        ids = "before + prompt + after" + " or unprompted" * self._layout.framing.stateless
        goal, words = arm.goal, model.vocabulary.tokenizer
        self._goal = goal if goal.reference_column else SAY  # Any other might be a user's code.
        own = f"{goal.horizon_places[-1]} + " if goal.horizon_places else ""
        self.closing = _CLOSING.format(
            ids=ids, own=own, **_CAUSAL if is_causal else _ENCODER_DECODER
        )
        if goal.reference_column:
            self.closing += _DIVERGENCE
        elif not goal.horizon_places:
            self.closing += _CHANCES.format(temperature=goal.decoding_temperature or 1)
        marks = [mark for mark in (words.bos_token_id, words.eos_token_id) if mark is not None]
        if goal.max_perplexity and marks:
            self.closing += _PERPLEXITY.format(opening=marks[:1])

    def inputs(self, pair: Pair) -> str:
        """Raises `PairError` if the model cannot be asked the pair."""
        problem = self._layout.pose(pair, self._goal)
        lines = [f"before, after = {list(problem.before)}, {list(problem.after)}"]
        if self._layout.framing.stateless:
            lines.append(f"unprompted = {list(problem.unprompted)}")
        if problem.decoder_prefix:
            lines.append(f"start = {list(problem.decoder_prefix)}")
        if reference := problem.reference_input:
            lines.append(f"reference = {[*reference.before, *reference.after]}")
        answers = [list(answer) for answer in problem.answers]
        lines.append(f"answers = {answers}" + "  # the target first" * (len(answers) > 1))
        return "\n".join(lines)


def model_of(arm: Arm) -> "ModelInfo":
    """Raises `InputError` unless the very files that were studied can be read."""
    if arm.in_memory:
        raise InputError("The model was in memory, and the results do not hold its weights.")
    if not (Path(arm.folder).is_dir() if arm.folder else re.match("[0-9a-f]{40}", arm.revision)):
        raise InputError("The model's files were not found.")
    from pipeline.models.describe import describe  # imports torch

    spec = spec_of(arm)
    model = describe(spec, job_of(spec, arm.framing), quiet=True)  # The run has warned already.
    if model.revision != arm.revision:
        raise InputError("The model's files have changed since these results were found.")
    return model
