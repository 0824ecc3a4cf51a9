# Is a larger model easier to steer? docs/model-size.md has the commands and what was found.
# It reads short.csv from its own folder. For pairs of your own:
#   reach pairs wikitext --model openai-community/gpt2 --state-lengths 4 --states 300 \
#     --targets next --targets other --out short.csv
# On a GPU, add gpt2-xl to the same results with --model openai-community/gpt2-xl.
#
# The main test takes the unexpected targets, with echo allowed, at the largest budget that every
# model has had. It is the paired slope of mean least k against the logarithm of size, in each of
# the two families, with 95% intervals that hold together. A larger model is easier to steer if
# both lie below 0. Every other comparison is secondary.
pairs: short.csv
models:
  - distilbert/distilgpt2
  - openai-community/gpt2
  - openai-community/gpt2-medium
  - openai-community/gpt2-large
  - EleutherAI/pythia-14m
  - EleutherAI/pythia-70m
  - EleutherAI/pythia-160m
  - EleutherAI/pythia-410m
methods:
  - {name: auto, label: echo, ranking: attention}
  - {name: auto, label: no-echo, ranking: attention, echo: false}
lengths: [1, 2, 3, 4, 6, 8]
budget: 200
shard_size: 100  # A large model on a CPU needs this many pairs to fill its batches.
