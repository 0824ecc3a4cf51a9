# Is a larger model easier to steer? docs/model-size.md has the commands and what was found.
# It reads short.csv from its own folder. For pairs of your own:
#   reach pairs wikitext --model openai-community/gpt2 --state-lengths 4 --out short.csv
# On a GPU, add gpt2-xl to the same results with --model openai-community/gpt2-xl.
pairs: short.csv
models:
  - distilbert/distilgpt2
  - openai-community/gpt2
  - openai-community/gpt2-medium
  - openai-community/gpt2-large
  - EleutherAI/pythia-14m
  - EleutherAI/pythia-70m
  - EleutherAI/pythia-160m
methods:
  - {name: auto, label: echo}
  - {name: auto, label: no-echo, echo: false}
lengths: [1, 2, 3, 4, 6, 8]
budget: 200
shard_size: 50  # A large model on a CPU needs this many pairs to fill its batches.
